#pragma once

#include "Call.h"

#include <functional>
#include <memory>
#include <variant>
#include <vector>

namespace simulated_cuda {

// A launch with its own copy of the parameters.
struct KernelLaunch {
  CUDA_KERNEL_NODE_PARAMS description{};
  std::vector<std::vector<std::byte>> parameters;
  std::vector<void*> pointers;
};

// The node of CUDA 13.5 that these headers lack: three arrays of one length.
struct CopyBatch {
  static constexpr int kType = 14;
  std::vector<CUdeviceptr> destinations, sources;
  std::vector<size_t> sizes;
};

// What a stream does at once, or what a capture keeps as a node.
struct Work {
  CUgraphNodeType type;
  // May be empty.
  std::function<void(CUstream_st&)> run;
  // What the queries about a node of this type return.
  std::variant<
      std::monostate,
      std::shared_ptr<KernelLaunch>,
      CUDA_MEMCPY3D,
      CopyBatch,
      CUDA_MEMSET_NODE_PARAMS,
      CUDA_HOST_NODE_PARAMS,
      CUevent,
      CUDA_MEM_ALLOC_NODE_PARAMS,
      std::vector<CUstreamBatchMemOpParams>,
      // A child graph, or a conditional node's bodies.
      std::vector<std::shared_ptr<CUgraph_st>>>
      details;
};

using Nodes = std::vector<CUgraphNode>;

} // namespace simulated_cuda

struct CUgraphNode_st : simulated_cuda::Handle<CUgraphNode_st> {
  simulated_cuda::Work work;
  simulated_cuda::Nodes dependencies;
  bool is_enabled = true;
  // That of all the edges which lead to it.
  CUgraphEdgeData edge{};
  // For the caller of cuGraphAddNode, who borrows the array.
  std::vector<CUgraph> bodies;
};

struct CUgraph_st : simulated_cuda::Handle<CUgraph_st> {
  CUgraphNode add(simulated_cuda::Work work, simulated_cuda::Nodes after);

  // Oldest first, which is an order in which they can run.
  std::vector<std::unique_ptr<CUgraphNode_st>> nodes;
};
