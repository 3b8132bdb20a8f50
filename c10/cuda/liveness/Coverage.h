#pragma once

#include <c10/cuda/CUDAGraphInputs.h>
#include <c10/cuda/liveness/Lock.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <set>

namespace c10::cuda::liveness {

constexpr std::string_view kDriverError = "driver-error";

// What the checker could not see in one graph. It does not warn: a warning can
// be an exception, which would break a capture. Thread safe.
class C10_CUDA_API Coverage {
 public:
  // Runs a part of the checker. If that throws, `subject` becomes a gap and the
  // result is false. Meanwhile noteGap() adds to this object.
  bool attempt(const char* subject, function_ref<void()> work) noexcept;

  // It takes the GIL if the gap has a Python stack.
  void note(CoverageGap gap);
  std::vector<CoverageGap> gaps();
  // Those that no earlier call returned.
  std::vector<CoverageGap> takeNewGaps();

  // Whether a part of the checker or a driver call has failed.
  bool hasErrors() const {
    return has_errors_;
  }
  // Noting a gap would need memory too, so this only sets a flag.
  void ranOutOfMemory() noexcept {
    has_errors_ = is_out_of_memory_ = true;
  }
  bool isOutOfMemory() const {
    return is_out_of_memory_;
  }

 private:
  LeafMutex mutex_;
  std::vector<CoverageGap> gaps_;
  // The text and the Python frames of each gap.
  std::set<std::string> known_;
  size_t taken_ = 0;
  std::atomic<bool> has_errors_{false};
  std::atomic<bool> is_out_of_memory_{false};
};

// Adds to the Coverage whose attempt() the thread is in, if any. With no place
// given, it is that of the capture.
C10_CUDA_API void noteGap(
    std::string_view cause,
    std::string what,
    Trace place = {});

} // namespace c10::cuda::liveness
