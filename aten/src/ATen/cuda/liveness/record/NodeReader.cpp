#include <ATen/cuda/liveness/record/NodeReader.h>

#include <c10/cuda/liveness/Coverage.h>
#include <c10/cuda/liveness/Names.h>
#include <c10/cuda/liveness/Spellings.h>
#include <c10/util/tempfile.h>

#include <cstring>
#include <fstream>

namespace c10::cuda::liveness {
namespace {

using Role = Parameter::Role;

// The headers of CUDA 13.0 and earlier do not have this kind of node.
constexpr int kCopyBatchNode = 14;
struct CopyBatch {
  size_t count;
  const CUdeviceptr* destinations;
  const CUdeviceptr* sources;
  const size_t* sizes;
};

// No call leads from a conditional node to its bodies before CUDA 13.2, but the
// driver's picture of a graph has every node's handle.
std::vector<CUgraphNode> nodesInPictureOf(CUgraph graph) {
  std::vector<CUgraphNode> nodes;
  const auto file = try_make_tempfile();
  if (!file ||
      AT_DRIVER(
          cuGraphDebugDotPrint,
          graph,
          file->name.c_str(),
          unsigned{CU_GRAPH_DEBUG_DOT_FLAGS_HANDLES}) != CUDA_SUCCESS) {
    return nodes;
  }
  std::ifstream picture(file->name);
  for (std::string line; std::getline(picture, line);) {
    const size_t at = line.find("0x", line.find(spelling::kNodeHandle));
    if (at != line.npos) {
      const Address handle = std::stoull(line.substr(at), nullptr, 16);
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      nodes.push_back(reinterpret_cast<CUgraphNode>(handle));
    }
  }
  return nodes;
}

// `extra` is a list of keys and values that names one buffer of parameters.
ArrayRef<char> packedParameters(void** extra) {
  const char* buffer = nullptr;
  size_t size = 0;
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      buffer = static_cast<const char*>(extra[1]);
    } else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[1] != nullptr) {
      size = *static_cast<const size_t*>(extra[1]);
    }
  }
  return {buffer, buffer != nullptr ? size : 0};
}

class NodeReader {
 public:
  explicit NodeReader(Record& record) : record_(record) {}

  // Reads the unread nodes that lead to these, oldest first.
  void claim(ArrayRef<CUgraphNode> frontier, const Mark& mark) {
    mark_ = &mark;
    // A node of another branch can be older than the last look at this one.
    bool joins = frontier.size() > 1;
    // Each with the edges that lead to it, once those have been asked for.
    SmallVector<std::pair<CUgraphNode, std::optional<Range>>, 8> pending;
    for (auto next = frontier.rbegin(); next != frontier.rend(); ++next) {
      pending.emplace_back(*next, std::nullopt);
    }
    while (!pending.empty()) {
      const auto [node, edges] = pending.pop_back_val();
      if (edges) {
        after_ =
            std::max({record_.opened, mark.all_after, joins ? 0 : mark.after});
        for (const Edge& edge : edges->of(record_.edges)) {
          after_ = std::max(after_, added_after_[edge.from]);
        }
        added_after_[node] = after_;
        read(node, node);
      } else if (added_after_.emplace(node, 0).second) {
        const Range found = readEdges(node);
        joins = joins || found.end - found.begin > 1;
        pending.emplace_back(node, found);
        for (const Edge& edge : found.of(record_.edges)) {
          pending.emplace_back(
              static_cast<CUgraphNode>(const_cast<void*>(edge.from)),
              std::nullopt);
        }
      }
    }
  }

  std::vector<CoverageGap> gaps;
  // Any one of the graph's conditional nodes.
  CUgraphNode conditional = nullptr;

  void addGap(std::string_view cause, std::string what) {
    const bool has_own = mark_->trace.python || mark_->op == kNone;
    gaps.push_back(
        {cause,
         std::move(what),
         has_own ? mark_->trace : record_.ops[mark_->op].trace});
  }

 private:
  struct Kernel {
    std::string_view name;
    // The offset and the size of each parameter.
    std::vector<std::pair<size_t, size_t>> slots;
    bool is_transparent = false;
  };

  Range readEdges(CUgraphNode node) {
    SmallVector<CUgraphNode, 4> from;
    SmallVector<CUgraphEdgeData, 4> data;
    size_t count = 0;
    // The count that comes back is capped at the room given.
    for (size_t room = 4; count == from.size(); room *= 8) {
      from.resize(count = room);
      data.resize(room);
      const CUresult result = AT_DRIVER(
          cuGraphNodeGetDependencies_v2,
          node,
          from.data(),
          data.data(),
          &count);
      count = succeeded(result, "a node's dependencies") ? count : 0;
    }
    const Index begin = endOf(record_.edges);
    for (size_t i = 0; i < count; ++i) {
      // An operator's kernel that starts early must wait, in eager mode too.
      const bool is_full = (data[i].type == 0 && data[i].from_port == 0) ||
          (mark_->op != kNone &&
           record_.ops[mark_->op].kind != OpKind::NoOperator);
      record_.edges.push_back({from[i], node, is_full});
    }
    return {begin, endOf(record_.edges)};
  }

  void add(Role role, const void* bytes, size_t size) {
    record_.parameters.push_back({role, record_.addBytes(bytes, size)});
  }
  void add(Role role, uint64_t number) {
    add(role, &number, sizeof(number));
  }

  const Kernel& describe(CUfunction function, CUkernel kernel) {
    const auto [entry, is_new] = kernels_.emplace(
        function != nullptr ? static_cast<void*>(function) : kernel, Kernel());
    Kernel& known = entry->second;
    const char* name = nullptr;
    if (!is_new) {
      return known;
    }
    // A launch may pass a CUkernel in place of a CUfunction.
    if (function != nullptr &&
        AT_DRIVER(cuFuncGetName, &name, function) != CUDA_SUCCESS) {
      kernel =
          kernel != nullptr ? kernel : reinterpret_cast<CUkernel>(function);
      function = nullptr;
    }
    const bool is_named = function != nullptr ||
        succeeded(AT_DRIVER(cuKernelGetName, &name, kernel), "a kernel");
    known.name =
        internName(is_named && name != nullptr ? name : "unknown kernel");
    CUresult status = is_named ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
    while (status == CUDA_SUCCESS) {
      const size_t index = known.slots.size();
      auto& [offset, size] = known.slots.emplace_back();
      status = function != nullptr
          ? AT_DRIVER(cuFuncGetParamInfo, function, index, &offset, &size)
          : AT_DRIVER(cuKernelGetParamInfo, kernel, index, &offset, &size);
    }
    // That error is the only way to learn the number of parameters. An old
    // driver has a gap of its own.
    if (status == CUDA_ERROR_INVALID_VALUE) {
      known.slots.pop_back();
      known.is_transparent = known.name.rfind(spelling::kAtenKernel, 0) == 0;
    } else if (known.slots.clear(); status != CUDA_ERROR_NOT_FOUND) {
      succeeded(status, "a kernel's parameters");
    }
    return known;
  }

  bool readKernel(CUgraphNode handle, Node& node) {
    CUDA_KERNEL_NODE_PARAMS_v2 launch{};
    if (!succeeded(
            AT_DRIVER(cuGraphKernelNodeGetParams_v2, handle, &launch),
            "a kernel node")) {
      return false;
    }
    const Kernel& kernel = describe(launch.func, launch.kern);
    node.kernel = kernel.name;
    // clang-format off
    node.geometry = {
        launch.gridDimX, launch.gridDimY, launch.gridDimZ, launch.blockDimX,
        launch.blockDimY, launch.blockDimZ, launch.sharedMemBytes};
    // clang-format on
    // Only a pointer to one of the op's tensors counts in such a struct, which
    // can be kilobytes long.
    const bool skips_structs = kernel.is_transparent && !record_.is_detailed &&
        record_.kindOf(node) == OpKind::Aten &&
        !record_.ops[node.op].has_outside_memory;
    const ArrayRef<char> packed = packedParameters(launch.extra);
    if (kernel.slots.empty() && !packed.empty()) {
      add(Role::Packed, packed.data(), packed.size());
    }
    for (size_t i = 0; i < kernel.slots.size(); ++i) {
      const auto [offset, size] = kernel.slots[i];
      if (skips_structs && size != sizeof(Address)) {
        continue;
      }
      if (launch.kernelParams != nullptr) {
        add(Role::Argument,
            launch.kernelParams[i],
            launch.kernelParams[i] != nullptr ? size : 0);
      } else if (offset < packed.size()) {
        const size_t rest = packed.size() - offset;
        add(size <= rest ? Role::Argument : Role::Packed,
            &packed[offset],
            std::min(size, rest));
      }
    }
    return kernel.is_transparent;
  }

  bool readCopy(CUgraphNode handle) {
    CUDA_MEMCPY3D copy{};
    if (!succeeded(
            AT_DRIVER(cuGraphMemcpyNodeGetParams, handle, &copy),
            "a memcpy node")) {
      return false;
    }
    const auto side = [&](Role role,
                          CUmemorytype type,
                          const void* host,
                          CUdeviceptr device) {
      if (type != CU_MEMORYTYPE_ARRAY) {
        add(role,
            type == CU_MEMORYTYPE_HOST ? reinterpret_cast<Address>(host)
                                       : device);
      }
    };
    side(Role::Source, copy.srcMemoryType, copy.srcHost, copy.srcDevice);
    side(Role::Destination, copy.dstMemoryType, copy.dstHost, copy.dstDevice);
    add(Role::Size, copy.WidthInBytes * copy.Height * copy.Depth);
    return true;
  }

  bool readCopyBatch(CUgraphNode handle) {
    CUgraphNodeParams parameters{};
    if (!succeeded(
            AT_DRIVER(cuGraphNodeGetParams, handle, &parameters),
            "a batch of copies")) {
      return false;
    }
    CopyBatch batch{};
    std::memcpy(&batch, &parameters.reserved1, sizeof(batch));
    for (size_t i = 0; i < batch.count; ++i) {
      // A size of 0 turns that copy off.
      if (batch.sizes[i] != 0) {
        add(Role::Source, batch.sources[i]);
        add(Role::Destination, batch.destinations[i]);
        add(Role::Size, batch.sizes[i]);
      }
    }
    return true;
  }

  bool readFill(CUgraphNode handle) {
    CUDA_MEMSET_NODE_PARAMS fill{};
    if (!succeeded(
            AT_DRIVER(cuGraphMemsetNodeGetParams, handle, &fill),
            "a memset node")) {
      return false;
    }
    add(Role::Destination, fill.dst);
    add(Role::Size, fill.elementSize * fill.width * fill.height);
    add(Role::Fill, fill.value);
    return true;
  }

  bool readMemoryOperations(CUgraphNode handle) {
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch{};
    if (!succeeded(
            AT_DRIVER(cuGraphBatchMemOpNodeGetParams, handle, &batch),
            "a memory operation node")) {
      return false;
    }
    for (const auto& step : ArrayRef(batch.paramArray, batch.count)) {
      const CUstreamBatchMemOpType type = step.operation;
      if (type == CU_STREAM_MEM_OP_WAIT_VALUE_32 ||
          type == CU_STREAM_MEM_OP_WAIT_VALUE_64) {
        add(Role::Argument, step.waitValue.address);
      } else if (
          type == CU_STREAM_MEM_OP_WRITE_VALUE_32 ||
          type == CU_STREAM_MEM_OP_WRITE_VALUE_64) {
        add(Role::Destination, step.writeValue.address);
      } else if (
          type != CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES &&
          type != CU_STREAM_MEM_OP_BARRIER) {
        addGap(
            "memory-operation",
            str("what a memory operation of type ", int{type}, " addresses"));
      }
    }
    return true;
  }

  // NCCL adds one to each collective that crosses a network.
  static bool isNcclHostNode(CUgraphNode handle) {
    CUDA_HOST_NODE_PARAMS call{};
    if (AT_DRIVER(cuGraphHostNodeGetParams, handle, &call) != CUDA_SUCCESS) {
      return false;
    }
    // A frame is looked up by its return address, which lies inside a function.
    const auto frame = std::make_shared<std::vector<void*>>(
        1, reinterpret_cast<char*>(call.fn) + 1);
    return spelling::mentions(
        nativeFrames({nullptr, frame})[0].file, spelling::kNcclLibrary);
  }

  // No edge leads into a child graph, so its node, `outer`, stands for its own.
  void read(CUgraphNode handle, CUgraphNode outer) {
    CUgraphNodeType type{};
    if (!succeeded(
            AT_DRIVER(cuGraphNodeGetType, handle, &type), "a node's type")) {
      return;
    }
    Node node{
        outer,
        {},
        true,
        mark_->op,
        mark_->ops_before,
        {endOf(record_.parameters)},
        {},
        after_,
        mark_->by,
        mark_->trace};
    CUgraph child = nullptr;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
    switch (static_cast<int>(type)) {
      case CU_GRAPH_NODE_TYPE_KERNEL:
        return keep(node, readKernel(handle, node));
      case CU_GRAPH_NODE_TYPE_MEMCPY:
        return keep(node, readCopy(handle));
      case kCopyBatchNode:
        return keep(node, readCopyBatch(handle));
      case CU_GRAPH_NODE_TYPE_MEMSET:
        return keep(node, readFill(handle));
      case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return keep(node, readMemoryOperations(handle));
      case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        conditional = handle;
        return;
      case CU_GRAPH_NODE_TYPE_GRAPH:
        if (succeeded(
                AT_DRIVER(cuGraphChildGraphNodeGetGraph, handle, &child),
                "a child graph")) {
          for (CUgraphNode inner : nodesOf(child)) {
            added_after_[inner] = after_;
            read(inner, outer);
          }
        }
        return;
      case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        if (succeeded(
                AT_DRIVER(cuGraphMemAllocNodeGetParams, handle, &allocation),
                "an allocation node")) {
          record_.allocations.push_back({allocation.dptr, allocation.bytesize});
        }
        return;
      default:
        // The other known types (event, semaphore, free) address no tensor.
        if (type > CU_GRAPH_NODE_TYPE_CONDITIONAL) {
          addGap("unknown-node", str("into nodes of type ", int{type}));
        } else if (type == CU_GRAPH_NODE_TYPE_HOST && !isNcclHostNode(handle)) {
          addGap("host-node", "what a host function reads or writes");
        }
    }
  }

  void keep(Node& node, bool is_transparent) {
    node.is_transparent = is_transparent;
    if (node.op != kNone) {
      record_.ops[node.op].has_launched = true;
    }
    node.parameters.end = endOf(record_.parameters);
    record_.nodes.push_back(std::move(node));
  }

  Record& record_;
  const Mark* mark_ = nullptr;
  Tick after_ = 0;
  // It has every node that has been met.
  ska::flat_hash_map<const void*, Tick> added_after_;
  // For one capture only: a module can be unloaded and its handles reused.
  ska::flat_hash_map<const void*, Kernel> kernels_;
};

} // namespace

std::vector<CoverageGap> readNodes(
    CUgraph graph,
    ArrayRef<Mark> marks,
    const Mark& last,
    Record& record) {
  const std::vector<CUgraphNode> nodes = nodesOf(graph);
  record.handles.assign(nodes.begin(), nodes.end());
  // The marks of another capture hold stale handles, unless it was a body.
  std::vector<CUgraphNode> in_bodies;
  const auto is_elsewhere = [](const Mark& mark) { return mark.is_elsewhere; };
  if (std::any_of(marks.begin(), marks.end(), is_elsewhere)) {
    in_bodies = nodesInPictureOf(graph);
  }
  const std::set<CUgraphNode> known(in_bodies.begin(), in_bodies.end());
  record.nodes.clear();
  record.nodes.reserve(nodes.size());
  record.edges.clear();
  record.allocations.clear();
  NodeReader reader(record);
  for (const Mark& mark : marks) {
    const auto is_known = [&](auto node) { return known.count(node) != 0; };
    if (!mark.is_elsewhere ||
        std::all_of(mark.nodes.begin(), mark.nodes.end(), is_known)) {
      reader.claim(mark.nodes, mark);
    }
  }
  for (CUgraphNode node : nodes) {
    reader.claim(node, last);
  }
  record.has_conditional_node = reader.conditional != nullptr;
  if (record.has_conditional_node) {
    in_bodies = in_bodies.empty() ? nodesInPictureOf(graph) : in_bodies;
    if (std::count(in_bodies.begin(), in_bodies.end(), reader.conditional) ==
        0) {
      reader.addGap(
          "conditional-body",
          "into a conditional node, whose bodies the driver does not show");
    }
    reader.claim(in_bodies, last);
  }
  return std::move(reader.gaps);
}

} // namespace c10::cuda::liveness
