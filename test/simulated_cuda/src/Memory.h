#pragma once

#include "Device.h"

namespace simulated_cuda {

// Memory from the stream-ordered allocator. A graph's stays for good, since
// each launch allocates the same addresses again.
CUdeviceptr allocateInOrder(CUctx_st& context, size_t size, bool for_graph);
// Until then, it cannot be freed.
void noteLaunchOfAllocation(CUdeviceptr address);
void freeInOrder(CUdeviceptr address);

// CU_MEMORYTYPE_HOST for pinned and pageable memory alike.
CUmemorytype memoryTypeAt(CUdeviceptr address);

// These fail for a device address that is not mapped.
void copyBytes(CUdeviceptr to, CUdeviceptr from, size_t size);
void fillBytes(CUdeviceptr to, unsigned char value, size_t size);

inline CUdeviceptr toAddress(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

inline void* toPointer(CUdeviceptr address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(address);
}

} // namespace simulated_cuda
