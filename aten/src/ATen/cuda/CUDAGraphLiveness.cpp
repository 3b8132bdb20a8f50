#include <ATen/cuda/CUDAGraphLiveness.h>

#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/liveness/GraphChecker.h>

namespace at::cuda {

void set_check_input_liveness(CUDAGraph& graph, bool enabled) {
#ifdef USE_ROCM
  TORCH_CHECK_NOT_IMPLEMENTED(!enabled, "ROCm cannot check a graph's inputs.");
#endif
  graph.request_checker(enabled);
}

static liveness::GraphChecker& checkerOf(const CUDAGraph& graph) {
  const auto& checker = graph.checker();
  TORCH_CHECK(
      checker && !checker->hasFailed(),
      "This graph has no checked capture. Call set_check_input_liveness() ",
      "before capture_begin(), or set TORCH_CUDA_GRAPH_LIVENESS=1.");
  return *checker;
}

std::vector<GraphInput> external_inputs(const CUDAGraph& graph) {
  return checkerOf(graph).listInputs();
}

std::vector<GraphCoverageGap> coverage_gaps(const CUDAGraph& graph) {
  return checkerOf(graph).info().gaps;
}

void check_inputs(const CUDAGraph& graph) {
  checkerOf(graph).checkNow();
}

} // namespace at::cuda
