#pragma once

#include <c10/cuda/CUDAGraphInputs.h>

namespace c10::cuda::liveness {

// The libraries above this one hand these in. Each may be null.
struct StackSources {
  // It is several times faster than the C library's unwinder.
  std::vector<void*> (*native)() = nullptr;
  std::shared_ptr<const PythonStack> (*python)() = nullptr;
  std::shared_ptr<const PythonStack> (*python_without_gil)() = nullptr;
};

// Call it before the first checked capture.
C10_CUDA_API void setStackSources(StackSources sources);

// The calling thread's stacks, or none if memory has run out. It may take the
// GIL. The C++ stack costs more than Python's.
C10_CUDA_API Trace captureTrace(bool with_cpp = true) noexcept;
// The same under the allocator's lock, where the GIL must not be taken.
C10_CUDA_API Trace captureTraceOfFree() noexcept;

} // namespace c10::cuda::liveness
