#pragma once

#include <c10/cuda/CUDAGraphInputs.h>

#include <cuda.h>

#include <optional>

static_assert(CUDA_VERSION >= 12030, "Graph liveness needs CUDA 12.3 or later");

// Calls the driver. DriverAPI has no entry point that reads a graph, and a
// wheel's cannot be extended. `name` is the exact symbol, since cuda.h maps the
// plain names to other signatures from one release to the next. Each argument
// must have exactly its parameter's type.
#define AT_DRIVER(name, ...)                                            \
  ([](auto... arguments) {                                              \
    static const auto call =                                            \
        reinterpret_cast<CUresult (*)(decltype(arguments)...)>(         \
            ::c10::cuda::liveness::driverSymbol(#name));                \
    return call != nullptr ? call(arguments...) : CUDA_ERROR_NOT_FOUND; \
  }(__VA_ARGS__))

namespace c10::cuda::liveness {

// Null if the driver lacks it. Throws if there is no driver.
void* driverSymbol(const char* name);

// Notes a coverage gap if the call failed.
bool succeeded(CUresult result, const char* what);

struct CaptureInfo {
  uint64_t id = 0;
  CUgraph graph = nullptr;
  // The nodes that the stream's next node will depend on.
  SmallVector<CUgraphNode, 2> frontier;
};

// Nothing unless the stream is part of a valid capture.
TORCH_CUDA_CPP_API std::optional<CaptureInfo> captureInfo(CUstream stream);

// No other thread may be adding to the graph.
std::vector<CUgraphNode> nodesOf(CUgraph graph);

struct DriverAllocation {
  Address address = 0;
  size_t size = 0;
  // Never reused in a process.
  uint64_t id = 0;
  Device device{DeviceType::CUDA};
};

// Nothing for pageable memory, and for an address that is not mapped. Throws if
// the driver cannot say.
std::optional<DriverAllocation> driverAllocationAt(Address address);

} // namespace c10::cuda::liveness
