#include "Compute.h"

#include "Memory.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace simulated_cuda {
namespace {

template <typename T>
T parameter(const KernelLaunch& launch, size_t position) {
  const auto& bytes = launch.parameters.at(position);
  require(bytes.size() >= sizeof(T), CUDA_ERROR_INVALID_VALUE);
  T value{};
  std::memcpy(&value, bytes.data(), sizeof(T));
  return value;
}

// The functor of ATen's compare_scalar_kernel starts with these fields.
template <typename T>
struct Comparison {
  int relation;
  T number;

  bool operator()(T x) const {
    return std::array{(x >= number), (x > number), (x <= number), (x < number)}
        .at(relation);
  }
};

template <typename T>
std::function<void()> compare(const KernelLaunch& launch) {
  const auto count = static_cast<size_t>(parameter<int>(launch, 0));
  const auto comparison = parameter<Comparison<T>>(launch, 1);
  const auto out_and_in = parameter<std::array<CUdeviceptr, 2>>(launch, 2);
  return [=] {
    std::vector<T> in(count);
    std::vector<unsigned char> out(count);
    copyBytes(toAddress(in.data()), out_and_in[1], count * sizeof(T));
    std::transform(in.begin(), in.end(), out.begin(), comparison);
    copyBytes(out_and_in[0], toAddress(out.data()), count);
  };
}

} // namespace

std::function<void()> effectOf(
    std::string_view kernel,
    const KernelLaunch& launch) {
  const auto has = [&](std::string_view part) {
    return kernel.find(part) != std::string_view::npos;
  };
  // The other forms of the kernel take strides or casts as well.
  if (has("vectorized_elementwise_kernel")) {
    if (has("compare_scalar_kernelIfE")) {
      return compare<float>(launch);
    }
    if (has("compare_scalar_kernelIdE")) {
      return compare<double>(launch);
    }
  }
  return {};
}

} // namespace simulated_cuda
