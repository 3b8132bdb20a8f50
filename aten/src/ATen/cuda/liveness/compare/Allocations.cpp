#include <ATen/cuda/liveness/compare/Comparison.h>

namespace c10::cuda::liveness {

void launchAllocations(CUgraph graph) {
  CUgraphExec executable = nullptr;
  if (AT_DRIVER(cuGraphInstantiateWithFlags, &executable, graph, 0ULL) !=
      CUDA_SUCCESS) {
    return;
  }
  bool is_harmless = true;
  for (CUgraphNode node : nodesOf(graph)) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_KERNEL;
    AT_DRIVER(cuGraphNodeGetType, node, &type);
    is_harmless &= type == CU_GRAPH_NODE_TYPE_MEM_ALLOC ||
        type == CU_GRAPH_NODE_TYPE_MEM_FREE ||
        type == CU_GRAPH_NODE_TYPE_EMPTY ||
        AT_DRIVER(cuGraphNodeSetEnabled, executable, node, 0U) == CUDA_SUCCESS;
  }
  if (is_harmless) {
    CUstream stream = getCurrentCUDAStream().stream();
    AT_DRIVER(cuGraphLaunch, executable, stream);
    AT_DRIVER(cuStreamSynchronize, stream);
  }
  AT_DRIVER(cuGraphExecDestroy, executable);
}

} // namespace c10::cuda::liveness
