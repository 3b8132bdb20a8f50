#include <ATen/cuda/liveness/Driver.h>

#include <ATen/DynamicLibrary.h>
#include <c10/cuda/liveness/Coverage.h>

#include <array>

namespace c10::cuda::liveness {

void* driverSymbol(const char* name) {
#ifdef _WIN32
  static at::DynamicLibrary driver("nvcuda.dll", nullptr, /*leak_handle=*/true);
#else
  static at::DynamicLibrary driver(
      "libcuda.so.1", nullptr, /*leak_handle=*/true);
#endif
  try {
    return driver.sym(name);
  } catch (const c10::Error&) {
    return nullptr;
  }
}

bool succeeded(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS) {
    noteGap(
        kDriverError,
        c10::str(what, " (CUDA driver error ", static_cast<int>(result), ")"));
  }
  return result == CUDA_SUCCESS;
}

std::optional<CaptureInfo> captureInfo(CUstream stream) {
  // The legacy stream never captures, and asking it can be an error.
  if (stream == nullptr) {
    return std::nullopt;
  }
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  const CUgraphNode* nodes = nullptr;
  // Without it the call fails on programmatic dependent launches.
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  const CUresult result = AT_DRIVER(
      cuStreamGetCaptureInfo_v3,
      stream,
      &status,
      &id,
      &graph,
      &nodes,
      &edges,
      &count);
  if (!succeeded(result, "the state of a stream") ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    return std::nullopt;
  }
  CaptureInfo info{id, graph, {}};
  info.frontier.append(nodes, nodes + count);
  return info;
}

std::vector<CUgraphNode> nodesOf(CUgraph graph) {
  std::vector<CUgraphNode> nodes;
  size_t count = 0;
  const auto list = [&](CUgraphNode* room) {
    return succeeded(
        AT_DRIVER(cuGraphGetNodes, graph, room, &count), "a graph's nodes");
  };
  nodes.resize(list(nullptr) ? count : 0);
  nodes.resize(!nodes.empty() && list(nodes.data()) ? count : 0);
  return nodes;
}

std::optional<DriverAllocation> driverAllocationAt(Address address) {
  unsigned type = 0;
  unsigned long long id = 0;
  CUdeviceptr start = 0;
  size_t size = 0;
  int ordinal = 0;
  std::array<CUpointer_attribute, 5> attributes{
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
      CU_POINTER_ATTRIBUTE_BUFFER_ID,
      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
      CU_POINTER_ATTRIBUTE_RANGE_SIZE,
      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 5> values{&type, &id, &start, &size, &ordinal};
  const CUresult result = AT_DRIVER(
      cuPointerGetAttributes,
      unsigned{attributes.size()},
      attributes.data(),
      values.data(),
      address);
  TORCH_CHECK(
      result == CUDA_SUCCESS,
      "cuPointerGetAttributes gave CUDA driver error ",
      static_cast<int>(result));
  if (type == 0) {
    return std::nullopt;
  }
  const Device device = type == CU_MEMORYTYPE_HOST
      ? Device(DeviceType::CPU)
      : Device(
            DeviceType::CUDA, static_cast<DeviceIndex>(std::max(ordinal, -1)));
  return DriverAllocation{static_cast<Address>(start), size, id, device};
}

} // namespace c10::cuda::liveness
