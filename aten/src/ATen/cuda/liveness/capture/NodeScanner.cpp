#include <ATen/cuda/liveness/capture/NodeScanner.h>

#include <ATen/cuda/liveness/Spellings.h>
#include <c10/cuda/liveness/Coverage.h>
#include <c10/cuda/liveness/Names.h>

#include <algorithm>
#include <cstring>

#ifndef _WIN32
#include <dlfcn.h>
#endif

namespace c10::cuda::liveness {
namespace {

using NodeHandles = SmallVector<CUgraphNode, 8>;

void appendDependencies(CUgraphNode node, NodeHandles& out) {
  const auto query = driver().cuGraphNodeGetDependencies_v2_;
  const size_t old_size = out.size();
  SmallVector<CUgraphEdgeData, 4> edges;
  size_t count = 0;
  // The count that comes back is capped at the room given.
  for (size_t room = 4;; room *= 8) {
    count = room;
    out.resize(old_size + room);
    edges.resize(room);
    if (!succeeded(
            query(node, &out[old_size], edges.data(), &count),
            "a node's dependencies")) {
      count = 0;
    }
    if (count < room) {
      break;
    }
  }
  out.resize(old_size + count);
}

Value numberValue(Value::Role role, uint64_t number, uint64_t axis = 0) {
  return {Value::Type::Integer, role, 0, number, axis};
}

// The parameters of a copy or a fill. Its words are all there by then.
void keepValues(Node& node, uint64_t size) {
  for (const auto& [address, evidence] : node.words) {
    const Value::Role role =
        evidence == Evidence::CopySource ? Value::kSource : Value::kDestination;
    node.values.push_back(
        {Value::Type::Bytes, role, 0, address, sizeof(address)});
  }
  node.values.push_back(numberValue(Value::kSize, size));
}

void keepParameter(size_t position, ArrayRef<std::byte> bytes, Node& node) {
  Value value{Value::Type::Bytes, static_cast<uint16_t>(position)};
  value.offset = bytes.size();
  if (bytes.size() <= sizeof(value.bits)) {
    std::memcpy(&value.bits, bytes.data(), bytes.size());
  } else {
    value.type = Value::Type::Struct;
    value.bits = node.structs.size();
    node.structs.emplace_back(
        reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  node.values.push_back(value);
}

Node readCopy(CUgraphNode handle, bool keeps_values) {
  Node node;
  CUDA_MEMCPY3D copy{};
  node.transparent = succeeded(
      driver().cuGraphMemcpyNodeGetParams_(handle, &copy), "a memcpy node");
  const auto add =
      [&](CUmemorytype type, const void* host, CUdeviceptr device, auto role) {
        if (type == CU_MEMORYTYPE_HOST) {
          node.words.push_back({reinterpret_cast<Address>(host), role});
        } else if (type != CU_MEMORYTYPE_ARRAY) {
          node.words.push_back({static_cast<Address>(device), role});
        }
      };
  if (node.transparent) {
    add(copy.srcMemoryType, copy.srcHost, copy.srcDevice, Evidence::CopySource);
    add(copy.dstMemoryType,
        copy.dstHost,
        copy.dstDevice,
        Evidence::Destination);
  }
  if (keeps_values) {
    keepValues(node, copy.WidthInBytes * copy.Height * copy.Depth);
  }
  return node;
}

Node readFill(CUgraphNode handle, bool keeps_values) {
  Node node;
  CUDA_MEMSET_NODE_PARAMS fill{};
  node.transparent = succeeded(
      driver().cuGraphMemsetNodeGetParams_(handle, &fill), "a memset node");
  if (node.transparent) {
    node.words.push_back({fill.dst, Evidence::Destination});
  }
  if (keeps_values) {
    keepValues(node, fill.elementSize * fill.width * fill.height);
    node.values.push_back(numberValue(Value::kFillValue, fill.value));
  }
  return node;
}

Node readMemoryOperations(CUgraphNode handle, bool keeps_values) {
  Node node;
  CUDA_BATCH_MEM_OP_NODE_PARAMS batch{};
  node.transparent = succeeded(
      driver().cuGraphBatchMemOpNodeGetParams_(handle, &batch),
      "a memory operation node");
  for (unsigned i = 0; node.transparent && i < batch.count; ++i) {
    const CUstreamBatchMemOpParams& step = batch.paramArray[i];
    switch (step.operation) {
      case CU_STREAM_MEM_OP_WAIT_VALUE_32:
      case CU_STREAM_MEM_OP_WAIT_VALUE_64:
        node.words.push_back({step.waitValue.address, Evidence::Parameter});
        break;
      case CU_STREAM_MEM_OP_WRITE_VALUE_32:
      case CU_STREAM_MEM_OP_WRITE_VALUE_64:
        node.words.push_back({step.writeValue.address, Evidence::Destination});
        break;
      case CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES:
      case CU_STREAM_MEM_OP_BARRIER:
        break;
      default:
        noteGap(
            "memory-operation",
            c10::str(
                "what a memory operation of type ",
                static_cast<int>(step.operation),
                " addresses"));
    }
  }
  if (keeps_values) {
    keepValues(node, batch.count);
  }
  return node;
}

// NCCL adds one to each collective that crosses a network. It touches no
// tensor.
bool isNcclHostNode([[maybe_unused]] CUgraphNode handle) {
#ifdef _WIN32
  return false;
#else
  CUDA_HOST_NODE_PARAMS call{};
  Dl_info info{};
  return driver().cuGraphHostNodeGetParams_(handle, &call) == CUDA_SUCCESS &&
      dladdr(reinterpret_cast<void*>(call.fn), &info) != 0 &&
      info.dli_fname != nullptr &&
      spelling::mentions(info.dli_fname, spelling::kNcclLibraries);
#endif
}

// `extra` is a list of keys and values that names one buffer of parameters.
ArrayRef<std::byte> packedParameters(void** extra) {
  const std::byte* buffer = nullptr;
  size_t size = 0;
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      buffer = static_cast<const std::byte*>(extra[1]);
    } else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[1] != nullptr) {
      size = *static_cast<const size_t*>(extra[1]);
    }
  }
  return {buffer, buffer != nullptr ? size : 0};
}

void keepValues(
    const CUDA_KERNEL_NODE_PARAMS_v2& launch,
    ArrayRef<ParameterSlot> slots,
    Node& node) {
  // NCCL's parameters differ at each launch. Its op's arguments stand in.
  if (spelling::mentions(node.kernel, spelling::kNcclKernels)) {
    return;
  }
  const auto packed = packedParameters(launch.extra);
  for (size_t i = 0; i < slots.size(); ++i) {
    const auto [offset, size] = slots[i];
    if (launch.kernelParams == nullptr) {
      if (offset + size <= packed.size()) {
        keepParameter(i, packed.slice(offset, size), node);
      }
    } else if (const void* bytes = launch.kernelParams[i]) {
      keepParameter(i, {static_cast<const std::byte*>(bytes), size}, node);
    }
  }
  node.values.insert(
      node.values.end(),
      {numberValue(Value::kGrid, launch.gridDimX, 0),
       numberValue(Value::kGrid, launch.gridDimY, 1),
       numberValue(Value::kGrid, launch.gridDimZ, 2),
       numberValue(Value::kBlock, launch.blockDimX, 0),
       numberValue(Value::kBlock, launch.blockDimY, 1),
       numberValue(Value::kBlock, launch.blockDimZ, 2),
       numberValue(Value::kSharedMemory, launch.sharedMemBytes)});
}

} // namespace

NodeScanner::Kernel& NodeScanner::describe(
    CUfunction function,
    CUkernel kernel) {
  const void* key = function != nullptr ? static_cast<void*>(function) : kernel;
  const auto known = kernels_.find(key);
  if (known != kernels_.end()) {
    return known->second;
  }
  const Driver& calls = driver();
  const char* name = nullptr;
  if (function != nullptr &&
      calls.cuFuncGetName_(&name, function) != CUDA_SUCCESS) {
    // A launch may pass a CUkernel in place of a CUfunction.
    kernel = kernel != nullptr ? kernel : reinterpret_cast<CUkernel>(function);
    function = nullptr;
  }
  const bool named = function != nullptr ||
      succeeded(calls.cuKernelGetName_(&name, kernel), "a kernel");

  Kernel result;
  result.name = internName(named && name != nullptr ? name : "unknown kernel");
  result.is_aten = result.name.rfind(spelling::kAtenKernel, 0) == 0;
  result.readable = named && calls.cuFuncGetParamInfo_ != nullptr;
  while (result.readable) {
    ParameterSlot slot;
    const size_t index = result.slots.size();
    const CUresult status = function != nullptr
        ? calls.cuFuncGetParamInfo_(function, index, &slot.offset, &slot.size)
        : calls.cuKernelGetParamInfo_(kernel, index, &slot.offset, &slot.size);
    // That error is the only way to learn the number of parameters.
    if (status == CUDA_ERROR_INVALID_VALUE) {
      break;
    }
    result.readable = succeeded(status, "a kernel's parameters");
    result.slots.push_back(slot);
  }
  if (!result.readable) {
    result.slots.clear();
  }
  return kernels_[key] = std::move(result);
}

Node NodeScanner::readKernel(CUgraphNode handle, const Scan& scan) {
  Node node;
  node.transparent = false;
  CUDA_KERNEL_NODE_PARAMS_v2 launch{};
  if (!succeeded(
          driver().cuGraphKernelNodeGetParams_v2_(handle, &launch),
          "a kernel node")) {
    return node;
  }
  Kernel& kernel = describe(launch.func, launch.kern);
  ++kernel.launches;
  node.kernel = kernel.name;
  node.transparent = kernel.is_aten && kernel.readable;
  if (scan.keeps_values) {
    keepValues(launch, kernel.slots, node);
  }
  if (launch.kernelParams == nullptr) {
    scanPackedParameters(packedParameters(launch.extra), kernel.slots, node);
    return node;
  }
  for (size_t i = 0; i < kernel.slots.size(); ++i) {
    const auto* bytes = static_cast<const std::byte*>(launch.kernelParams[i]);
    const size_t size = kernel.slots[i].size;
    if (bytes != nullptr &&
        (size == sizeof(Address) || !scan.skips_aten_structs ||
         !node.transparent)) {
      scanParameter({bytes, size}, node);
    }
  }
  return node;
}

void NodeScanner::read(CUgraphNode node, Scan& scan) {
  const Driver& calls = driver();
  if (keeps_edges_ && edges_.count(node) == 0) {
    NodeHandles before;
    appendDependencies(node, before);
    edges_[node].assign(before.begin(), before.end());
  }
  const auto add = [&](Node read) {
    scan.nodes.emplace_back(std::move(read)).handle = node;
  };
  CUgraphNodeType type{};
  if (!succeeded(calls.cuGraphNodeGetType_(node, &type), "a node's type")) {
    return;
  }
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    add(readKernel(node, scan));
  } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    add(readCopy(node, scan.keeps_values));
  } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    add(readFill(node, scan.keeps_values));
  } else if (type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP) {
    add(readMemoryOperations(node, scan.keeps_values));
  } else if (type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    ++conditionals_;
  } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
    CUgraph child = nullptr;
    if (succeeded(
            calls.cuGraphChildGraphNodeGetGraph_(node, &child),
            "a child graph")) {
      const size_t first = scan.nodes.size();
      readAll(child, scan);
      // No edge leads into it, so the child graph's node stands for its own.
      for (size_t i = first; i < scan.nodes.size(); ++i) {
        scan.nodes[i].handle = node;
      }
    }
  } else if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
    CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
    if (succeeded(
            calls.cuGraphMemAllocNodeGetParams_(node, &allocation),
            "an allocation node")) {
      scan.allocations.push_back({allocation.dptr, allocation.bytesize});
    }
  } else if (type == CU_GRAPH_NODE_TYPE_HOST && !isNcclHostNode(node)) {
    noteGap("host-node", "what a host function reads or writes");
  } else if (type > CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    // The other known types (event, semaphore, free) address no tensor.
    noteGap(
        "unknown-node",
        c10::str("into nodes of type ", static_cast<int>(type)));
  }
}

void NodeScanner::readUpTo(ArrayRef<CUgraphNode> frontier, Scan& scan) {
  NodeHandles pending;
  std::copy(frontier.begin(), frontier.end(), std::back_inserter(pending));
  NodeHandles found;
  while (!pending.empty()) {
    scan.joins = scan.joins || pending.size() > 1;
    CUgraphNode node = pending.pop_back_val();
    if (seen_.insert(node).second) {
      found.push_back(node);
      const size_t first = pending.size();
      appendDependencies(node, pending);
      if (keeps_edges_) {
        edges_[node].assign(pending.begin() + first, pending.end());
      }
    }
  }
  std::for_each(
      found.rbegin(), found.rend(), [&](auto node) { read(node, scan); });
}

SmallVector<CUgraphNode, 2> NodeScanner::defer(ArrayRef<CUgraphNode> frontier) {
  SmallVector<CUgraphNode, 2> unread;
  for (CUgraphNode node : frontier) {
    if (seen_.insert(node).second) {
      unread.push_back(node);
    }
  }
  return unread;
}

void NodeScanner::readDeferred(CUgraphNode node, Scan& scan) {
  NodeHandles dependencies;
  appendDependencies(node, dependencies);
  readUpTo(dependencies, scan);
  read(node, scan);
}

void NodeScanner::readAll(CUgraph graph, Scan& scan) {
  const auto list = driver().cuGraphGetNodes_;
  size_t count = 0;
  if (!succeeded(list(graph, nullptr, &count), "a graph's nodes") ||
      count == 0) {
    return;
  }
  std::vector<CUgraphNode> nodes(count);
  if (!succeeded(list(graph, nodes.data(), &count), "a graph's nodes")) {
    return;
  }
  nodes.resize(std::min(count, nodes.size()));
  for (CUgraphNode node : nodes) {
    if (seen_.insert(node).second) {
      read(node, scan);
    }
  }
}

bool NodeScanner::catchUp(CUgraph graph, Scan& scan) {
  constexpr size_t kAllowancePerCall = 32;
  allowance_ += kAllowancePerCall;
  if (allowance_ < seen_.size()) {
    return false;
  }
  allowance_ -= seen_.size();
  size_t count = 0;
  if (succeeded(
          driver().cuGraphGetNodes_(graph, nullptr, &count),
          "a graph's nodes") &&
      count + seen_elsewhere_ != seen_.size()) {
    readAll(graph, scan);
    seen_elsewhere_ = seen_.size() - count;
    // A program that has done so once is likely to do it again.
    allowance_ += kFirstAllowance;
  }
  return true;
}

std::map<std::string_view, size_t> NodeScanner::launchesByKernel() const {
  std::map<std::string_view, size_t> launches;
  for (const auto& [handle, kernel] : kernels_) {
    launches[kernel.name] += kernel.launches;
  }
  return launches;
}

} // namespace c10::cuda::liveness
