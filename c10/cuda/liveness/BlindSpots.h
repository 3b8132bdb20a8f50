#pragma once

#include <c10/cuda/CUDAMacros.h>

#include <string>

namespace c10::cuda::liveness {

// Completes "The CUDA graph liveness check cannot see ...". The warning waits
// for warnOfBlindSpots(): a warning can be an exception, which would break a
// capture.
C10_CUDA_API void noteBlindSpot(const std::string& what);
C10_CUDA_API void noteOutOfHostMemory() noexcept;

C10_CUDA_API bool hasUnreportedBlindSpots();

// Warns of each blind spot once in a process.
C10_CUDA_API void warnOfBlindSpots();

} // namespace c10::cuda::liveness
