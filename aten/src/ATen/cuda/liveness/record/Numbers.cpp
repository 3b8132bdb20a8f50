#include <ATen/cuda/liveness/record/Numbers.h>

#include <c10/core/DynamicCast.h>

#include <array>
#include <charconv>
#include <cstring>

namespace c10::cuda::liveness {

IValue readNumber(ScalarType dtype, const void* element) {
  if (dtype == kFloat || dtype == kDouble || dtype == kHalf ||
      dtype == kBFloat16) {
    return fetch_and_cast<double>(dtype, element);
  }
  if (dtype == kComplexFloat || dtype == kComplexDouble) {
    return fetch_and_cast<complex<double>>(dtype, element);
  }
  if (dtype == kChar || dtype == kShort || dtype == kInt) {
    return fetch_and_cast<int64_t>(dtype, element);
  }
  int64_t bits = 0;
  std::memcpy(&bits, element, std::min(elementSize(dtype), sizeof(bits)));
  return bits;
}

std::string numberText(const IValue& number) {
  if (number.isComplexDouble()) {
    return c10::str(number.toComplexDouble());
  }
  if (!number.isDouble()) {
    return std::to_string(number.toInt());
  }
  const double real = number.toDouble();
  const auto single = static_cast<float>(real);
  std::array<char, 32> text{};
  char* const end = text.data() + text.size();
  return {
      text.data(),
      single == real ? std::to_chars(text.data(), end, single).ptr
                     : std::to_chars(text.data(), end, real).ptr};
}

} // namespace c10::cuda::liveness
