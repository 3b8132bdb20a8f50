// Graphs: their nodes, the queries about them, and launches.
#include "Graph.h"

#include "Stream.h"

#include <algorithm>
#include <cstring>
#include <fstream>

using namespace simulated_cuda;

struct CUgraphExec_st : Handle<CUgraphExec_st> {
  std::shared_ptr<CUgraph_st> graph;
  // Its own nodes, by those of the graph that it was made from.
  std::unordered_map<CUgraphNode, CUgraphNode> twins;
};

namespace {

using Subgraphs = std::vector<std::shared_ptr<CUgraph_st>>;

void runAll(const CUgraph_st& graph, CUstream_st& stream) {
  for (const auto& node : graph.nodes) {
    if (node->work.run && node->is_enabled) {
      node->work.run(stream);
    }
  }
}

std::shared_ptr<CUgraph_st> clone(
    const CUgraph_st& graph,
    std::unordered_map<CUgraphNode, CUgraphNode>& twins) {
  auto copy = std::make_shared<CUgraph_st>();
  for (const auto& node : graph.nodes) {
    Nodes after = node->dependencies;
    for (CUgraphNode& dependency : after) {
      dependency = twins.at(dependency);
    }
    twins[node.get()] = copy->add(node->work, std::move(after));
  }
  return copy;
}

Work nested(CUgraphNodeType type, const Subgraphs& graphs, bool runs_first) {
  const auto run = [first = graphs.at(0), runs_first](CUstream_st& stream) {
    if (runs_first) {
      runAll(*first, stream);
    }
  };
  return {type, run, graphs};
}

template <typename Details>
Details& detailsOf(CUgraphNode node) {
  auto* details =
      std::get_if<Details>(&CUgraphNode_st::from(node).work.details);
  require(details != nullptr, CUDA_ERROR_INVALID_VALUE);
  return *details;
}

// With no array it gives the count. With one, the count is capped at its room.
void list(const Nodes& nodes, CUgraphNode* out, size_t* count) {
  if (out != nullptr) {
    std::fill_n(out, *count, nullptr);
    *count = std::min(*count, nodes.size());
    std::copy_n(nodes.begin(), *count, out);
  } else {
    *count = nodes.size();
  }
}

// Only the lines that carry a handle are drawn.
void draw(const CUgraph_st& graph, std::ostream& picture) {
  for (const auto& node : graph.nodes) {
    picture << "node handle: " << node.get() << '\n';
    if (const auto* inner = std::get_if<Subgraphs>(&node->work.details)) {
      for (const auto& body : *inner) {
        draw(*body, picture);
      }
    }
  }
}

} // namespace

CUgraphNode CUgraph_st::add(Work work, Nodes after) {
  auto& node = nodes.emplace_back(std::make_unique<CUgraphNode_st>());
  node->work = std::move(work);
  node->dependencies = std::move(after);
  return node.get();
}

CUresult cuGraphCreate(CUgraph* graph, unsigned /*flags*/) {
  return call(__func__, [&] { *graph = new CUgraph_st(); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call(__func__, [&] { delete &CUgraph_st::from(graph); });
}

CUresult cuGraphInstantiateWithFlags(
    CUgraphExec* executable,
    CUgraph graph,
    unsigned long long /*flags*/) {
  return call(__func__, [&] {
    auto made = std::make_unique<CUgraphExec_st>();
    made->graph = clone(CUgraph_st::from(graph), made->twins);
    *executable = made.release();
  });
}

CUresult cuGraphNodeSetEnabled(CUgraphExec in, CUgraphNode node, unsigned on) {
  return call(__func__, [&] {
    const auto twin = CUgraphExec_st::from(in).twins.find(node);
    require(
        twin != in->twins.end() &&
            twin->second->work.type <= CU_GRAPH_NODE_TYPE_MEMSET,
        CUDA_ERROR_INVALID_VALUE);
    twin->second->is_enabled = on != 0;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call(__func__, [&] {
    refuseIfUnsafeForCaptures();
    delete &CUgraphExec_st::from(executable);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return call(__func__, [&] {
    const auto graph = CUgraphExec_st::from(executable).graph;
    CUstream_st& stream = streamOf(handle);
    refuseIfCapturing(stream);
    submit(stream, nested(CU_GRAPH_NODE_TYPE_GRAPH, {graph}, true));
  });
}

CUresult cuGraphAddChildGraphNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    CUgraph child) {
  return call(__func__, [&] {
    std::unordered_map<CUgraphNode, CUgraphNode> twins;
    const Subgraphs copy{clone(CUgraph_st::from(child), twins)};
    *node = CUgraph_st::from(graph).add(
        nested(CU_GRAPH_NODE_TYPE_GRAPH, copy, true), {after, after + count});
  });
}

// No kernel can set a condition, so its lowest bit keeps the default value.
CUresult cuGraphConditionalHandleCreate(
    CUgraphConditionalHandle* handle,
    CUgraph /*graph*/,
    CUcontext /*context*/,
    unsigned default_value,
    unsigned /*flags*/) {
  static CUgraphConditionalHandle count = 0;
  return call(
      __func__, [&] { *handle = 2 * ++count + (default_value != 0 ? 1 : 0); });
}

CUresult cuGraphAddNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    const CUgraphEdgeData* /*edges*/,
    size_t count,
    CUgraphNodeParams* parameters) {
  return call(__func__, [&] {
    if (parameters->type != CU_GRAPH_NODE_TYPE_CONDITIONAL) {
      notModelled("cuGraphAddNode, but for conditional nodes");
    }
    CUDA_CONDITIONAL_NODE_PARAMS& conditional = parameters->conditional;
    Subgraphs bodies;
    while (bodies.size() < conditional.size) {
      bodies.push_back(std::make_shared<CUgraph_st>());
    }
    require(!bodies.empty(), CUDA_ERROR_INVALID_VALUE);
    *node = CUgraph_st::from(graph).add(
        nested(parameters->type, bodies, conditional.handle % 2 != 0),
        {after, after + count});
    for (const auto& body : bodies) {
      (*node)->bodies.push_back(body.get());
    }
    conditional.phGraph_out = (*node)->bodies.data();
  });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* out, size_t* count) {
  return call(__func__, [&] {
    Nodes nodes;
    for (const auto& node : CUgraph_st::from(graph).nodes) {
      nodes.push_back(node.get());
    }
    list(nodes, out, count);
  });
}

CUresult cuGraphNodeGetDependencies(
    CUgraphNode node,
    CUgraphNode* out,
    CUgraphEdgeData* edges,
    size_t* count) {
  return call(__func__, [&] {
    list(CUgraphNode_st::from(node).dependencies, out, count);
    if (edges != nullptr) {
      std::fill_n(edges, *count, node->edge);
    }
  });
}

CUresult cuGraphDebugDotPrint(CUgraph graph, const char* path, unsigned flags) {
  return call(__func__, [&] {
    if (flags != CU_GRAPH_DEBUG_DOT_FLAGS_HANDLES) {
      notModelled("a graph's picture, but for its handles");
    }
    std::ofstream picture(path);
    draw(CUgraph_st::from(graph), picture);
    require(picture.flush().good(), CUDA_ERROR_OPERATING_SYSTEM);
  });
}

extern "C" CUresult cuGraphNodeGetParams(
    CUgraphNode node,
    CUgraphNodeParams* out) {
  return call(__func__, [&] {
    CopyBatch& batch = detailsOf<CopyBatch>(node);
    const std::array<const void*, 3> arrays{
        batch.destinations.data(), batch.sources.data(), batch.sizes.data()};
    out->type = node->work.type;
    out->reserved1[0] = static_cast<long long>(batch.sizes.size());
    std::memcpy(&out->reserved1[1], arrays.data(), sizeof(arrays));
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return call(__func__, [&] { *type = CUgraphNode_st::from(node).work.type; });
}

CUresult cuGraphKernelNodeGetParams(
    CUgraphNode node,
    CUDA_KERNEL_NODE_PARAMS* out) {
  return call(__func__, [&] {
    *out = detailsOf<std::shared_ptr<KernelLaunch>>(node)->description;
  });
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* out) {
  return call(__func__, [&] { *out = detailsOf<CUDA_MEMCPY3D>(node); });
}

CUresult cuGraphMemsetNodeGetParams(
    CUgraphNode node,
    CUDA_MEMSET_NODE_PARAMS* out) {
  return call(
      __func__, [&] { *out = detailsOf<CUDA_MEMSET_NODE_PARAMS>(node); });
}

CUresult cuGraphHostNodeGetParams(
    CUgraphNode node,
    CUDA_HOST_NODE_PARAMS* out) {
  return call(__func__, [&] { *out = detailsOf<CUDA_HOST_NODE_PARAMS>(node); });
}

CUresult cuGraphEventRecordNodeGetEvent(CUgraphNode node, CUevent* out) {
  return call(__func__, [&] { *out = detailsOf<CUevent>(node); });
}

CUresult cuGraphEventWaitNodeGetEvent(CUgraphNode node, CUevent* out) {
  return call(__func__, [&] { *out = detailsOf<CUevent>(node); });
}

CUresult cuGraphMemAllocNodeGetParams(
    CUgraphNode node,
    CUDA_MEM_ALLOC_NODE_PARAMS* out) {
  return call(
      __func__, [&] { *out = detailsOf<CUDA_MEM_ALLOC_NODE_PARAMS>(node); });
}

CUresult cuGraphBatchMemOpNodeGetParams(
    CUgraphNode node,
    CUDA_BATCH_MEM_OP_NODE_PARAMS* out) {
  return call(__func__, [&] {
    auto& steps = detailsOf<std::vector<CUstreamBatchMemOpParams>>(node);
    *out = {nullptr, static_cast<unsigned>(steps.size()), steps.data(), 0};
  });
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* child) {
  return call(__func__, [&] {
    *child = detailsOf<Subgraphs>(node).front().get();
    require(
        node->work.type == CU_GRAPH_NODE_TYPE_GRAPH, CUDA_ERROR_INVALID_VALUE);
  });
}
