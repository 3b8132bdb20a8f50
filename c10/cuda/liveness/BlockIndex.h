#pragma once

#include <c10/cuda/CUDAGraphInputs.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <map>
#include <memory>

namespace c10::cuda::liveness {

// Counts the table's events. A block's birth is also its generation.
using Tick = uint64_t;

struct Watch;

struct Allocation {
  Address address = 0;
  size_t size = 0;
  Device device{DeviceType::CUDA};
  // The stream on which the caching allocator will reuse the memory.
  void* stream = nullptr;

  Address end() const {
    return address + size;
  }
  bool contains(Address other) const {
    return other - address < size;
  }
};

// One allocation, from birth to death. Reused memory gets a new Block.
struct Block : Allocation {
  Block(const Allocation& allocation, MemoryKind kind, PoolId id, Tick now)
      : Allocation(allocation), memory(kind), born(now), pool(id) {}

  const MemoryKind memory;
  const Tick born;
  // 0 while alive. Written under the table's lock.
  std::atomic<Tick> died{0};

  // Changes only for memory that an open capture has just made.
  PoolId pool;

  // The rest is guarded by the table's lock.
  // Where it died. Until then, where it was born, if it took the address of a
  // dead input.
  Trace trace;
  SmallVector<Watch*, 1> watches;
};

using BlockPtr = std::shared_ptr<Block>;

// Disjoint blocks, ordered by address. Not thread safe.
class C10_CUDA_API BlockIndex {
 public:
  // Replaces whatever overlaps the block.
  void insert(BlockPtr block);
  // Does nothing if another block has taken its place.
  void erase(const Block& block);
  std::vector<BlockPtr> takeOverlapping(Address begin, Address end);
  BlockPtr containing(Address address) const;
  void prefetchStartingAt(ArrayRef<Address> addresses) const;

  auto begin() const {
    return blocks_.begin();
  }
  auto end() const {
    return blocks_.end();
  }

  void clear() {
    // Its own clear() walks all the buckets that it has ever needed.
    for (const auto& entry : blocks_) {
      by_start_.erase(entry.first);
    }
    blocks_.clear();
  }

 private:
  using Blocks = std::map<Address, BlockPtr>;

  Blocks::iterator remove(Blocks::iterator position);

  Blocks blocks_;
  // Most lookups are for the start of a block, and the tree is slow for them.
  ska::flat_hash_map<Address, BlockPtr> by_start_;
};

} // namespace c10::cuda::liveness
