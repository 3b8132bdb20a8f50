// What a stream can do besides launching kernels.
#include "Memory.h"
#include "Stream.h"

#include <algorithm>

using namespace simulated_cuda;

namespace {

using MemoryOperations = std::vector<CUstreamBatchMemOpParams>;

void perform(const CUstreamBatchMemOpParams& step) {
  const auto& write = step.writeValue;
  if (step.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
    copyBytes(write.address, toAddress(&write.value), sizeof(write.value));
  } else if (step.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64) {
    copyBytes(write.address, toAddress(&write.value64), sizeof(write.value64));
  } else {
    notModelled("running memory operations other than writes");
  }
}

} // namespace

CUresult cuMemcpyAsync(
    CUdeviceptr to,
    CUdeviceptr from,
    size_t size,
    CUstream stream) {
  return call(__func__, [&] {
    CUDA_MEMCPY3D copy{};
    copy.WidthInBytes = size;
    copy.Height = copy.Depth = 1;
    if ((copy.srcMemoryType = memoryTypeAt(from)) == CU_MEMORYTYPE_HOST) {
      copy.srcHost = toPointer(from);
    } else {
      copy.srcDevice = from;
    }
    if ((copy.dstMemoryType = memoryTypeAt(to)) == CU_MEMORYTYPE_HOST) {
      copy.dstHost = toPointer(to);
    } else {
      copy.dstDevice = to;
    }
    const auto run = [=](CUstream_st&) { copyBytes(to, from, size); };
    if (size != 0) {
      submit(streamOf(stream), {CU_GRAPH_NODE_TYPE_MEMCPY, run, copy});
    }
  });
}

CUresult cuGraphAddMemcpyNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    const CUDA_MEMCPY3D* copy,
    CUcontext /*context*/) {
  return addToGraph(
      __func__, node, graph, {after, after + count}, [&](auto on) {
        return cuMemcpyAsync(
            copy->dstDevice | toAddress(copy->dstHost),
            copy->srcDevice | toAddress(copy->srcHost),
            copy->WidthInBytes,
            on);
      });
}

CUresult cuGraphAddMemsetNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    const CUDA_MEMSET_NODE_PARAMS* fill,
    CUcontext /*context*/) {
  return addToGraph(
      __func__, node, graph, {after, after + count}, [&](auto on) {
        return cuMemsetD8Async(fill->dst, fill->value, fill->width, on);
      });
}

CUresult cuGraphAddHostNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    const CUDA_HOST_NODE_PARAMS* host) {
  return addToGraph(
      __func__, node, graph, {after, after + count}, [&](auto on) {
        return cuLaunchHostFunc(on, host->fn, host->userData);
      });
}

CUresult cuGraphAddBatchMemOpNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    const CUDA_BATCH_MEM_OP_NODE_PARAMS* batch) {
  return addToGraph(
      __func__, node, graph, {after, after + count}, [&](auto on) {
        return cuStreamBatchMemOp(on, batch->count, batch->paramArray, 0);
      });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return call(__func__, [&] {
    check(cuMemcpyAsync(to, from, size, nullptr));
    now() = std::max(now(), streamOf(nullptr).end.time);
  });
}

CUresult cuMemcpyHtoDAsync(
    CUdeviceptr to,
    const void* from,
    size_t size,
    CUstream stream) {
  return call(__func__, [&] {
    check(cuMemcpyAsync(to, toAddress(from), size, stream));
  });
}

CUresult cuMemcpyDtoHAsync(
    void* to,
    CUdeviceptr from,
    size_t size,
    CUstream stream) {
  return call(__func__, [&] {
    check(cuMemcpyAsync(toAddress(to), from, size, stream));
  });
}

CUresult cuMemsetD8Async(
    CUdeviceptr to,
    unsigned char value,
    size_t size,
    CUstream stream) {
  return call(__func__, [&] {
    const CUDA_MEMSET_NODE_PARAMS fill{to, 0, value, 1, size, 1};
    const auto run = [=](CUstream_st&) { fillBytes(to, value, size); };
    if (size != 0) {
      submit(streamOf(stream), {CU_GRAPH_NODE_TYPE_MEMSET, run, fill});
    }
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream handle) {
  return call(__func__, [&] {
    CUstream_st& stream = streamOf(handle);
    CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
    allocation.bytesize = size;
    *address = allocation.dptr =
        allocateInOrder(stream.context, size, stream.end.capture != nullptr);
    const auto run = [at = *address](CUstream_st&) {
      noteLaunchOfAllocation(at);
    };
    submit(stream, {CU_GRAPH_NODE_TYPE_MEM_ALLOC, run, allocation});
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return call(__func__, [&] {
    const auto run = [=](CUstream_st&) { freeInOrder(address); };
    submit(streamOf(stream), {CU_GRAPH_NODE_TYPE_MEM_FREE, run});
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return call(__func__, [&] {
    const auto run = [=](CUstream_st&) {
      withoutLock([&] { function(data); });
    };
    const CUDA_HOST_NODE_PARAMS details{function, data};
    submit(streamOf(stream), {CU_GRAPH_NODE_TYPE_HOST, run, details});
  });
}

CUresult cuStreamBatchMemOp(
    CUstream stream,
    unsigned count,
    CUstreamBatchMemOpParams* first,
    unsigned /*flags*/) {
  return call(__func__, [&] {
    const MemoryOperations steps(first, first + count);
    const auto run = [steps](CUstream_st&) {
      std::for_each(steps.begin(), steps.end(), perform);
    };
    submit(streamOf(stream), {CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, run, steps});
  });
}

CUresult cuStreamWriteValue32(
    CUstream stream,
    CUdeviceptr address,
    cuuint32_t value,
    unsigned flags) {
  CUstreamBatchMemOpParams step{};
  step.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, address, {value}, flags};
  return call(
      __func__, [&] { check(cuStreamBatchMemOp(stream, 1, &step, 0)); });
}

// Adds a node of a type that a later CUDA might bring.
extern "C" CUresult simulatedCudaAddNodeOfType(CUstream stream, int type) {
  return call(__func__, [&] {
    submit(streamOf(stream), {static_cast<CUgraphNodeType>(type)});
  });
}

extern "C" CUresult simulatedCudaAddCopyBatch(
    CUstream stream,
    CUdeviceptr* to,
    CUdeviceptr* from,
    size_t* sizes,
    size_t count) {
  return call(__func__, [&] {
    CopyBatch batch{
        {to, to + count}, {from, from + count}, {sizes, sizes + count}};
    submit(
        streamOf(stream),
        {static_cast<CUgraphNodeType>(CopyBatch::kType),
         nullptr,
         std::move(batch)});
  });
}
