#pragma once

#include <ATen/cuda/liveness/GraphChecker.h>

// What check_against() needs of a capture.
namespace c10::cuda::liveness {

// The grad mode, the inference mode, the dtype of CUDA's autocast, which is
// Undefined while that is off, whether it caches, and how many autocasts had
// been entered.
using OpModes = std::tuple<bool, bool, ScalarType, bool, int>;

// Those under which the capturing thread began its outermost ops, in order of
// their first use.
TORCH_CUDA_CPP_API std::vector<OpModes> modesOf(GraphChecker& graph);

// The first op of the thread's next capture will count as inside at least so
// many autocasts. The outermost one clears the cache of casts as it exits, and
// nothing else tells how many of them a step enters itself.
TORCH_CUDA_CPP_API int& autocastDepthToReach();

// Throws if the new capture, which is private and still has its memory, is
// another graph.
TORCH_CUDA_CPP_API void compare(GraphChecker& graph, GraphChecker& again);

// CUDA refuses to free what a graph allocates until that has been launched, and
// PyTorch then aborts. This launches it with all its work turned off, unless it
// has a node that cannot be.
TORCH_CUDA_CPP_API void launchAllocations(CUgraph graph);

// Runs `release`, which destroys a graph that was captured on `stream`. The
// cuBLAS workspaces in its pool go with it, and all others stay.
TORCH_CUDA_CPP_API void releaseWithOwnWorkspaces(
    PoolId pool,
    const void* stream,
    function_ref<void()> release);

} // namespace c10::cuda::liveness
