#include "Call.h"
#include "Caller.h"

#include <pthread.h>

#include <array>
#include <cstdio>
#include <mutex>
#include <regex>
#include <string>

namespace simulated_cuda {
namespace {

constexpr double kMillisecondsPerCall = 0.01;

std::mutex device_mutex;
thread_local int depth = 0;
// Not a string, since calls still come after a thread's destructors have run.
thread_local std::array<char, 256> last_missing{};
bool forked = false;
std::array<char, 256> faulty_kernel{};
bool has_faulted = false;

struct PlannedFailure {
  std::regex calls;
  std::string caller;
  long skip = 0;
  long count = 0;
};
PlannedFailure* planned = nullptr;

bool isPlannedToFail(const char* name) {
  if (planned == nullptr || planned->count == 0 ||
      !std::regex_match(name, planned->calls) ||
      !(planned->caller.empty() || isCalledBy(planned->caller)) ||
      planned->skip-- > 0) {
    return false;
  }
  --planned->count;
  return true;
}

bool usesContext(const char* name) {
  static const auto& others =
      *new std::regex("cu(Device|Ctx.*Current|Thread).*");
  return !std::regex_match(name, others);
}

CUresult run(c10::function_ref<void()> body) {
  CUresult result = CUDA_SUCCESS;
  ++depth;
  try {
    body();
  } catch (const Failure& failure) {
    result = failure.result;
  }
  --depth;
  return result;
}

} // namespace

CUresult call(const char* name, c10::function_ref<void()> body) {
  if (depth > 0) {
    return run(body);
  }
  // As with CUDA, a process that has used the device cannot hand it to a fork.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  if (forked) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  const std::lock_guard lock(device_mutex);
  now() += kMillisecondsPerCall;
  return run([&] {
    require(!has_faulted || !usesContext(name), CUDA_ERROR_ILLEGAL_ADDRESS);
    require(!isPlannedToFail(name), CUDA_ERROR_UNKNOWN);
    body();
  });
}

bool isInDevice() {
  return depth > 0;
}

void noteKernelRun(std::string_view name) {
  has_faulted |=
      faulty_kernel[0] != 0 && name.find(faulty_kernel.data()) != name.npos;
}

void withoutLock(c10::function_ref<void()> action) {
  const int outer = std::exchange(depth, 0);
  device_mutex.unlock();
  action();
  device_mutex.lock();
  depth = outer;
}

void notModelled(const char* what) {
  std::snprintf(
      last_missing.data(),
      last_missing.size(),
      "the simulated device does not model %s",
      what);
  std::fprintf(stderr, "error: %s\n", last_missing.data());
  throw Failure{CUDA_ERROR_NOT_SUPPORTED};
}

const char* describe(CUresult result) {
  // PyTorch's tests and messages look for some of these words.
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "out of memory";
    case CUDA_ERROR_ILLEGAL_ADDRESS:
      return "an illegal memory access was encountered";
    case CUDA_ERROR_NOT_SUPPORTED:
      return last_missing[0] == 0 ? "not supported" : last_missing.data();
    default:
      const char* name = nullptr;
      cuGetErrorName(result, &name);
      return name != nullptr ? name : "unknown error";
  }
}

double& now() {
  static double milliseconds = 0;
  return milliseconds;
}

} // namespace simulated_cuda

using namespace simulated_cuda;

// Of the later calls whose names match, lets `skip` pass and fails the next
// `count`. If `caller` is a library's path, only its calls match. Returns how
// many of the failures planned before did not happen.
extern "C" long simulatedCudaFail(
    const char* calls,
    const char* caller,
    long skip,
    long count) {
  const std::lock_guard lock(device_mutex);
  const long unused = planned != nullptr ? planned->count : 0;
  delete std::exchange(
      planned, new PlannedFailure{std::regex(calls), caller, skip, count});
  return unused;
}

// The next kernel with this in its name ends the context.
extern "C" void simulatedCudaFaultIn(const char* kernel) {
  const std::lock_guard lock(device_mutex);
  std::snprintf(faulty_kernel.data(), faulty_kernel.size(), "%s", kernel);
}

// What each generated stand-in calls.
extern "C" int simulatedCudaNotModelled(const char* name) {
  return run([&] { notModelled(name); });
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = describe(result);
  return CUDA_SUCCESS;
}
