#pragma once

#include <c10/cuda/liveness/History.h>
#include <c10/cuda/liveness/Lock.h>
#include <c10/cuda/liveness/RecentAllocations.h>
#include <c10/util/flat_hash_map.h>

#include <optional>
#include <unordered_set>

namespace c10::cuda::liveness {

// The allocator's state at one moment.
struct AllocatorSnapshot {
  std::vector<std::pair<Allocation, PoolId>> segments;
  std::vector<Allocation> blocks;
};

// Who holds which address. It takes plain events and makes no CUDA call.
// Thread safe. See Note [CUDA graph input liveness].
class C10_CUDA_API AllocationTable {
 public:
  static AllocationTable& global();

  // The caching allocator's events.
  void allocated(const Allocation& allocation, PoolId pool = kDefaultPool) {
    if (!isAdmitted(pool) || !recent_.add(allocation)) {
      allocatedUnderLock(allocation, pool);
    }
  }
  void freed(Address address) {
    if (!recent_.remove(address)) {
      freedUnderLock(address);
    }
  }
  BlockPtr mapped(const Allocation& segment, PoolId pool);
  void unmapped(Address address, size_t size);

  // Events keep coming while a snapshot is taken, and win over it.
  void beginSnapshot();
  void finishSnapshot(const AllocatorSnapshot& snapshot);

  // Memory whose life the caching allocator does not report.
  BlockPtr addForeign(const Allocation& allocation, MemoryKind kind, PoolId id);
  void foreignFreed(const BlockPtr& block);
  void assignPool(Block& block, PoolId pool);
  void forgetSegment(const Block& segment);

  // A block that dies when any of this range is unmapped, whoever allocates it
  // meanwhile. Null if it starts in no segment.
  BlockPtr mappingOf(const Allocation& range);

  // The table keeps a History for each capture, until that is closed. Unless
  // another one opens, it leaves out the blocks of `ignored`, which may then
  // skip the lock.
  Tick openCapture(std::optional<PoolId> ignored);
  History closeCapture(Tick opened);
  // See History::during().
  std::pair<BlockPtr, bool> during(
      Tick opened,
      Address address,
      Tick after,
      Tick by);

  // The live block or, failing that, the segment. May be null.
  BlockPtr locate(Address address);
  std::vector<Allocation> liveBlocksOf(PoolId pool, Tick born_after);
  BlockPtr segmentAt(Address address);
  Holder holderOf(const Block& dead);
  Trace traceOf(const Block& block);

  // A dead block, for memory that was found freed. Its free is not known.
  BlockPtr alreadyFreed(const Allocation& allocation);

  // Counts the events that were lost because host memory ran out.
  std::atomic<uint64_t>& losses() {
    return losses_;
  }

  Tick now() const {
    return clock_;
  }

 private:
  friend class WatchList;

  static constexpr uint64_t kAnyPool = ~uint64_t{0};
  static constexpr uint64_t kNoPool = kAnyPool - 1;
  static uint64_t codeOf(PoolId pool) {
    return pool.first << 32U | pool.second;
  }
  bool isAdmitted(PoolId pool) const {
    const uint64_t admitted = admitted_.load(std::memory_order_relaxed);
    return admitted == kAnyPool || admitted == codeOf(pool);
  }

  void allocatedUnderLock(const Allocation& allocation, PoolId pool);
  void freedUnderLock(Address address);
  void updateAdmittedPool();
  void noteBirth(const BlockPtr& block);
  BlockPtr index(const Allocation& allocation);
  void indexAll();
  Trace traceIfNeeded(const Block& block, std::unique_lock<std::mutex>& lock);
  void markFreed(const BlockPtr& block, Trace trace);
  void markDead(Block& block, Trace trace);
  void countDeadInput(const Block& dead, int change);

  // It also guards the blocks and the watch lists.
  LeafMutex mutex_;
  // Most blocks die before anything is looked up, so they are indexed only
  // then. They wait here, or in unindexed_ once their slot is needed.
  RecentAllocations recent_;
  // The pool whose blocks may enter it.
  std::atomic<uint64_t> admitted_{kAnyPool};
  ska::flat_hash_map<Address, Allocation> unindexed_;
  BlockIndex cached_;
  BlockIndex foreign_;
  BlockIndex segments_;
  // By address and size. They may overlap.
  std::map<std::pair<Address, size_t>, std::weak_ptr<Block>> mappings_;
  // The addresses of dead inputs, whose next owners are worth a trace.
  ska::flat_hash_map<Address, int> dead_input_addresses_;
  std::map<Tick, History> open_captures_;
  struct Changes {
    std::unordered_set<Address> blocks;
    std::unordered_set<Address> segments;
  };
  std::optional<Changes> during_snapshot_;
  std::atomic<Tick> clock_{0};
  std::atomic<uint64_t> losses_{0};
};

} // namespace c10::cuda::liveness
