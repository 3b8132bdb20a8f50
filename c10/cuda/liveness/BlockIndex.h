#pragma once

#include <c10/cuda/CUDAGraphInputs.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <map>
#include <memory>

namespace c10::cuda::liveness {

// Counts the table's events. A block's birth is also its generation.
using Tick = uint64_t;

class WatchList;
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
      : Allocation(allocation), memory(kind), pool(std::move(id)), born(now) {}

  bool diedBy(Tick time) const {
    return died != 0 && died <= time;
  }

  const MemoryKind memory;
  // Changes only for memory that an open capture has just made.
  PoolId pool;
  const Tick born;
  // 0 while alive. Written under the table's lock.
  std::atomic<Tick> died{0};

  // The rest is guarded by the table's lock.
  // Where it died. Until then, where it was born, if it took the address of a
  // dead input.
  Trace trace;
  SmallVector<std::pair<WatchList*, Watch*>, 1> watches;
};

using BlockPtr = std::shared_ptr<Block>;

// Disjoint blocks, ordered by address. Not thread safe.
class BlockIndex {
 public:
  const std::map<Address, BlockPtr>& blocks() const {
    return blocks_;
  }

  // Replaces whatever overlaps the block.
  void insert(const BlockPtr& block) {
    takeOverlapping(block->address, block->end());
    blocks_[block->address] = block;
    by_start_[block->address] = block;
  }

  // Does nothing if another block has taken its place.
  void erase(const Block& block) {
    const auto found = blocks_.find(block.address);
    if (found != blocks_.end() && found->second.get() == &block) {
      by_start_.erase(block.address);
      blocks_.erase(found);
    }
  }

  std::vector<BlockPtr> takeOverlapping(Address begin, Address end) {
    std::vector<BlockPtr> taken;
    const BlockPtr first = containing(begin);
    auto next = blocks_.lower_bound(first ? first->address : begin);
    for (; next != blocks_.end() && next->first < end;
         next = blocks_.erase(next)) {
      taken.push_back(next->second);
      by_start_.erase(next->first);
    }
    return taken;
  }

  // The result may be null, and is valid until the next change.
  const BlockPtr& containing(Address address) const {
    static const BlockPtr none;
    if (const auto found = by_start_.find(address); found != by_start_.end()) {
      return found->second;
    }
    auto next = blocks_.upper_bound(address);
    return next != blocks_.begin() && (--next)->second->contains(address)
        ? next->second
        : none;
  }

 private:
  std::map<Address, BlockPtr> blocks_;
  // Most questions name a block's first byte, and a tree is slow to answer.
  ska::flat_hash_map<Address, BlockPtr> by_start_;
};

} // namespace c10::cuda::liveness
