#pragma once

#include <c10/cuda/CUDAGraphInputs.h>
#include <c10/macros/Export.h>
#include <c10/util/Exception.h>

#include <memory>
#include <vector>

namespace c10::cuda::liveness {
class GraphChecker;
} // namespace c10::cuda::liveness

namespace at::cuda {

struct CUDAGraph;

using GraphInput = c10::cuda::liveness::Input;
using GraphFinding = c10::cuda::liveness::Finding;
using GraphInfo = c10::cuda::liveness::GraphInfo;
using GraphCoverageGap = c10::cuda::liveness::CoverageGap;

// Thrown by CUDAGraph::replay(), before anything is launched.
class TORCH_CUDA_CPP_API CUDAGraphInputError : public c10::Error {
 public:
  explicit CUDAGraphInputError(
      std::vector<GraphFinding> findings,
      GraphInfo graph = {});

  const std::vector<GraphFinding>& findings() const {
    return *findings_;
  }
  const GraphInfo& graph() const {
    return *graph_;
  }

 private:
  std::shared_ptr<const std::vector<GraphFinding>> findings_;
  std::shared_ptr<const GraphInfo> graph_;
};

// Asks that the graph's later captures be checked for inputs that are freed.
// TORCH_CUDA_GRAPH_LIVENESS, if set, decides in its place.
// See Note [CUDA graph input liveness].
TORCH_CUDA_CPP_API void set_check_input_liveness(
    CUDAGraph& graph,
    bool enabled);

// The allocations that the graph needs alive. This and the calls below throw
// if the graph was captured without checking.
TORCH_CUDA_CPP_API std::vector<GraphInput> external_inputs(
    const CUDAGraph& graph);

// What the checker knows that it could not see in the graph. It never looks for
// pointers inside device memory.
TORCH_CUDA_CPP_API std::vector<GraphCoverageGap> coverage_gaps(
    const CUDAGraph& graph);

// Throws CUDAGraphInputError if a replay would be unsafe, and c10::Error if the
// graph could not be checked.
TORCH_CUDA_CPP_API void check_inputs(const CUDAGraph& graph);

} // namespace at::cuda
