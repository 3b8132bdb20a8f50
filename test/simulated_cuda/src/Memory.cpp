// Device memory and pinned memory. A device address faults if the host follows
// it, as on a GPU: its bytes lie elsewhere.
#include "Memory.h"

#include "Stream.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>

namespace simulated_cuda {
namespace {

constexpr size_t kPageSize = 2 << 20;

void* mapPages(void* hint, size_t size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(hint, size, protection, flags, -1, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return pages;
}

// Hands out the lowest free addresses, so freed ones soon come back.
class AddressSpace {
 public:
  explicit AddressSpace(CUdeviceptr hint)
      : begin_(toAddress(mapPages(toPointer(hint), kSize, PROT_NONE))) {}

  bool contains(CUdeviceptr address) const {
    return address - begin_ < kSize;
  }

  CUdeviceptr reserve(size_t size) {
    const size_t unit = size < kPageSize ? 512 : kPageSize;
    const auto align = [&](size_t at) { return (at + unit - 1) / unit * unit; };
    CUdeviceptr address = align(begin_);
    for (const auto& [start, end] : taken_) {
      if (address + size <= start) {
        break;
      }
      address = align(end);
    }
    require(contains(address + size), CUDA_ERROR_OUT_OF_MEMORY);
    taken_[address] = address + size;
    return address;
  }

  bool release(CUdeviceptr address) {
    return taken_.erase(address) != 0;
  }

 private:
  // ThreadSanitizer leaves a program far less address space.
  static inline const size_t kSize = size_t{1}
      << (dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr ? 38 : 43);
  const CUdeviceptr begin_;
  std::map<CUdeviceptr, CUdeviceptr> taken_;
};

AddressSpace& highAddresses() {
  static auto& space = *new AddressSpace(0);
  return space;
}

// Where a GPU puts reserved ranges and the stream-ordered allocator's memory.
AddressSpace& lowAddresses() {
  static auto& space = *new AddressSpace(0x3'0200'0000);
  return space;
}

// The bytes behind an allocation. It has no context if it is the host's.
struct Pages : Handle<Pages> {
  Pages(CUctx_st* owner, size_t count) : context(owner), size(count) {
    require(size > 0, CUDA_ERROR_INVALID_VALUE);
    require(
        owner == nullptr || size <= kDeviceBytes - owner->used_bytes,
        CUDA_ERROR_OUT_OF_MEMORY);
    bytes = mapPages(nullptr, size, PROT_READ | PROT_WRITE);
    if (context != nullptr) {
      context->used_bytes += size;
    }
  }
  ~Pages() {
    munmap(bytes, size);
    if (context != nullptr) {
      context->used_bytes -= size;
    }
  }

  CUctx_st* const context;
  const size_t size;
  void* bytes = nullptr;
};

enum class Source : uint8_t { Malloc, InOrder, Graph, MappedByHand, Pinned };

struct Mapping {
  CUdeviceptr address;
  size_t size;
  Source source;
  // Null for the program's own memory that it has registered.
  std::shared_ptr<Pages> pages;
  unsigned long long buffer_id;
  bool was_launched = false;
};

std::map<CUdeviceptr, Mapping>& mappings() {
  static auto& all = *new std::map<CUdeviceptr, Mapping>();
  return all;
}

// The references that cuMemCreate and cuMemRetainAllocationHandle gave out.
using Handles =
    std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Pages>>;

Handles& handles() {
  static auto& all = *new Handles();
  return all;
}

Handles::iterator findHandle(CUmemGenericAllocationHandle handle) {
  const auto found = handles().find(handle);
  require(found != handles().end(), CUDA_ERROR_INVALID_VALUE);
  return found;
}

CUmemGenericAllocationHandle retain(const std::shared_ptr<Pages>& pages) {
  return handles().emplace(toAddress(pages.get()), pages)->first;
}

const Mapping* mappingAt(CUdeviceptr address) {
  auto next = mappings().upper_bound(address);
  if (next == mappings().begin()) {
    return nullptr;
  }
  const Mapping& mapping = (--next)->second;
  return address - mapping.address < mapping.size ? &mapping : nullptr;
}

CUdeviceptr map(
    CUdeviceptr address,
    size_t size,
    Source source,
    std::shared_ptr<Pages> pages) {
  static unsigned long long last_id = 0;
  mappings()[address] = {address, size, source, std::move(pages), ++last_id};
  return address;
}

CUdeviceptr allocate(CUctx_st& context, size_t size, Source source) {
  auto pages = std::make_shared<Pages>(&context, size);
  auto& space = source == Source::Malloc ? highAddresses() : lowAddresses();
  return map(space.reserve(size), size, source, std::move(pages));
}

const Mapping& mappingThatStartsAt(CUdeviceptr address) {
  const auto found = mappings().find(address);
  require(found != mappings().end(), CUDA_ERROR_INVALID_VALUE);
  return found->second;
}

void unmap(CUdeviceptr address, Source source) {
  require(
      mappingThatStartsAt(address).source == source, CUDA_ERROR_INVALID_VALUE);
  mappings().erase(address);
}

// Where the host finds the bytes. Shortens `size` to those that follow there.
void* resolve(CUdeviceptr address, size_t& size) {
  if (memoryTypeAt(address) == CU_MEMORYTYPE_HOST) {
    // A replay that a faulty checker lets through must not end the tests.
    void* page = toPointer(address - address % getpagesize());
    require(msync(page, 1, MS_ASYNC) == 0, CUDA_ERROR_ILLEGAL_ADDRESS);
    return toPointer(address);
  }
  const Mapping* mapping = mappingAt(address);
  require(mapping != nullptr, CUDA_ERROR_INVALID_VALUE);
  const size_t offset = address - mapping->address;
  size = std::min(size, mapping->size - offset);
  return static_cast<char*>(mapping->pages->bytes) + offset;
}

template <typename Value>
void write(void* out, Value value) {
  std::memcpy(out, &value, sizeof(value));
}

void readAttribute(void* out, CUpointer_attribute which, CUdeviceptr address) {
  const Mapping* found = mappingAt(address);
  const Mapping mapping = found != nullptr ? *found : Mapping{};
  const bool on_host = mapping.source == Source::Pinned;
  CUctx_st* context = found == nullptr ? nullptr
      : on_host                        ? &contextOf(0)
                                       : mapping.pages->context;
  switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return write<unsigned>(out, found ? memoryTypeAt(address) : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return write<CUdeviceptr>(out, found ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return write<CUdeviceptr>(out, on_host ? address : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return write(out, mapping.buffer_id);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return write(out, mapping.address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return write(out, mapping.size);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return write<int>(out, context ? context->ordinal : CU_DEVICE_INVALID);
    default:
      notModelled("this pointer attribute");
  }
}

} // namespace

CUdeviceptr allocateInOrder(CUctx_st& context, size_t size, bool for_graph) {
  return allocate(context, size, for_graph ? Source::Graph : Source::InOrder);
}

void noteLaunchOfAllocation(CUdeviceptr address) {
  mappings().at(address).was_launched = true;
}

void freeInOrder(CUdeviceptr address) {
  const Source source = mappingThatStartsAt(address).source;
  require(
      source != Source::Graph || mappings()[address].was_launched,
      CUDA_ERROR_INVALID_VALUE);
  if (source != Source::Graph) {
    unmap(address, source == Source::Malloc ? source : Source::InOrder);
    (source == Source::Malloc ? highAddresses() : lowAddresses())
        .release(address);
  }
}

CUmemorytype memoryTypeAt(CUdeviceptr address) {
  return highAddresses().contains(address) || lowAddresses().contains(address)
      ? CU_MEMORYTYPE_DEVICE
      : CU_MEMORYTYPE_HOST;
}

void copyBytes(CUdeviceptr to, CUdeviceptr from, size_t size) {
  for (size_t done = 0, step = 0; done < size; done += step) {
    step = size - done;
    void* target = resolve(to + done, step);
    const void* source = resolve(from + done, step);
    std::memmove(target, source, step);
  }
}

void fillBytes(CUdeviceptr to, unsigned char value, size_t size) {
  for (size_t done = 0, step = 0; done < size; done += step) {
    step = size - done;
    void* target = resolve(to + done, step);
    std::memset(target, value, step);
  }
}

} // namespace simulated_cuda

using namespace simulated_cuda;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return call(__func__, [&] {
    setIfAsked(free, kDeviceBytes - currentContext().used_bytes);
    setIfAsked(total, kDeviceBytes);
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return call(__func__, [&] {
    refuseIfUnsafeForCaptures();
    *address = allocate(currentContext(), size, Source::Malloc);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call(__func__, [&] {
    refuseIfUnsafeForCaptures();
    freeInOrder(address);
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] {
    refuseIfUnsafeForCaptures();
    auto pages = std::make_shared<Pages>(nullptr, size);
    *pointer = pages->bytes;
    map(toAddress(*pointer), size, Source::Pinned, std::move(pages));
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return call(__func__, [&] {
    refuseIfUnsafeForCaptures();
    unmap(toAddress(pointer), Source::Pinned);
  });
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] {
    require(
        mappingAt(toAddress(pointer)) == nullptr,
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    map(toAddress(pointer), size, Source::Pinned, nullptr);
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return call(__func__, [&] { unmap(toAddress(pointer), Source::Pinned); });
}

CUresult cuPointerGetAttribute(
    void* value,
    CUpointer_attribute which,
    CUdeviceptr address) {
  return call(__func__, [&] {
    require(mappingAt(address) != nullptr, CUDA_ERROR_INVALID_VALUE);
    readAttribute(value, which, address);
  });
}

CUresult cuPointerGetAttributes(
    unsigned count,
    CUpointer_attribute* which,
    void** values,
    CUdeviceptr address) {
  return call(__func__, [&] {
    for (unsigned i = 0; i < count; ++i) {
      readAttribute(values[i], which[i], address);
    }
  });
}

CUresult cuMemGetAllocationGranularity(
    size_t* granularity,
    const CUmemAllocationProp* /*properties*/,
    CUmemAllocationGranularity_flags /*option*/) {
  return call(__func__, [&] { *granularity = kPageSize; });
}

CUresult cuMemAddressReserve(
    CUdeviceptr* address,
    size_t size,
    size_t /*alignment*/,
    CUdeviceptr /*hint*/,
    unsigned long long /*flags*/) {
  return call(__func__, [&] { *address = lowAddresses().reserve(size); });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t /*size*/) {
  return call(__func__, [&] {
    require(lowAddresses().release(address), CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuMemCreate(
    CUmemGenericAllocationHandle* handle,
    size_t size,
    const CUmemAllocationProp* properties,
    unsigned long long /*flags*/) {
  return call(__func__, [&] {
    require(size % kPageSize == 0, CUDA_ERROR_INVALID_VALUE);
    CUctx_st& context = contextOf(properties->location.id);
    *handle = retain(std::make_shared<Pages>(&context, size));
  });
}

CUresult cuMemRetainAllocationHandle(
    CUmemGenericAllocationHandle* handle,
    void* pointer) {
  return call(__func__, [&] {
    const Mapping* mapping = mappingAt(toAddress(pointer));
    require(
        mapping != nullptr && mapping->source == Source::MappedByHand,
        CUDA_ERROR_INVALID_VALUE);
    *handle = retain(mapping->pages);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, [&] { handles().erase(findHandle(handle)); });
}

CUresult cuMemMap(
    CUdeviceptr address,
    size_t size,
    size_t offset,
    CUmemGenericAllocationHandle handle,
    unsigned long long /*flags*/) {
  return call(__func__, [&] {
    const std::shared_ptr<Pages>& pages = findHandle(handle)->second;
    require(
        offset == 0 && size <= pages->size && mappingAt(address) == nullptr,
        CUDA_ERROR_INVALID_VALUE);
    map(address, size, Source::MappedByHand, pages);
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return call(__func__, [&] {
    for (CUdeviceptr next = address; next < address + size;) {
      const size_t mapped = mappingThatStartsAt(next).size;
      unmap(next, Source::MappedByHand);
      next += mapped;
    }
  });
}

CUresult cuMemSetAccess(
    CUdeviceptr address,
    size_t /*size*/,
    const CUmemAccessDesc* /*access*/,
    size_t /*count*/) {
  return call(__func__, [&] { mappingThatStartsAt(address); });
}
