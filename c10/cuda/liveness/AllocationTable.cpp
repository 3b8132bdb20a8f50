#include <c10/cuda/liveness/AllocationTable.h>

#include <c10/cuda/liveness/StackStore.h>
#include <c10/cuda/liveness/WatchList.h>

namespace c10::cuda::liveness {

constexpr size_t kMostUnindexedFrees = 4096;

AllocationTable& AllocationTable::global() {
  static auto& table = *new AllocationTable();
  return table;
}

BlockPtr AllocationTable::index(const Allocation& allocation) {
  const BlockPtr segment = segments_.containing(allocation.address);
  auto block = std::make_shared<Block>(
      allocation,
      MemoryKind::Cached,
      segment ? segment->pool : kDefaultPool,
      ++clock_);
  cached_.insert(block);
  return block;
}

void AllocationTable::indexAll() try {
  if (during_snapshot_) {
    return;
  }
  recent_.drain([&](const Allocation& allocation) { index(allocation); });
  if (!unindexed_.empty()) {
    // clear() would keep the buckets, and every later visit would walk them.
    decltype(unindexed_) taken;
    taken.swap(unindexed_);
    for (const auto& entry : taken) {
      index(entry.second);
    }
  }
} catch (const std::bad_alloc&) {
  ++losses_;
  throw;
}

void AllocationTable::indexFreed() {
  for (const BlockPtr& block : unindexed_freed_) {
    freed_in_capture_.insert(block);
  }
  unindexed_freed_.clear();
}

void AllocationTable::updateAdmittedPool() {
  const bool quiet = open_captures_.empty() && dead_input_addresses_.empty() &&
      !during_snapshot_;
  admitted_ = quiet ? kAnyPool : kNoPool;
}

void AllocationTable::ignoreTemporariesOf(PoolId pool) {
  const std::lock_guard lock(mutex_);
  if (open_captures_.size() == 1 && pool != kDefaultPool) {
    admitted_ = codeOf(pool);
  }
}

void AllocationTable::allocatedUnderLock(
    const Allocation& allocation,
    PoolId pool) {
  BlockPtr block;
  {
    const std::lock_guard lock(mutex_);
    const bool replaces_input =
        dead_input_addresses_.count(allocation.address) != 0;
    if ((open_captures_.empty() || isAdmitted(pool)) && !replaces_input) {
      // A long-lived block must not keep its slot from all later ones.
      if (const auto occupant = recent_.vacateSlotOf(allocation.address)) {
        unindexed_[occupant->address] = *occupant;
      }
      unindexed_[allocation.address] = allocation;
      return;
    }
    block = index(allocation);
    if (block->pool != kDefaultPool) {
      for (auto& capture : open_captures_) {
        capture.second.push_back(block);
      }
    }
    if (!replaces_input) {
      return;
    }
  }
  const Trace trace = captureTrace();
  const std::lock_guard lock(mutex_);
  block->trace = trace;
}

Trace AllocationTable::traceIfNeeded(
    const Block& block,
    std::unique_lock<std::mutex>& lock) {
  // An open capture may yet turn out to use it, unless it is a temporary.
  const bool may_be_input = !open_captures_.empty() &&
      (block.pool == kDefaultPool ||
       block.born < open_captures_.rbegin()->first);
  if (block.watches.empty() && !may_be_input) {
    return {};
  }
  lock.unlock();
  Trace trace = captureTrace();
  lock.lock();
  return trace;
}

void AllocationTable::freedUnderLock(Address address) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (C10_UNLIKELY(during_snapshot_)) {
    during_snapshot_->blocks.insert(address);
  }
  if (unindexed_.erase(address) == 0) {
    if (const BlockPtr block = cached_.containing(address)) {
      markFreed(block, traceIfNeeded(*block, lock));
    }
  }
}

void AllocationTable::markDead(Block& block, Trace trace) {
  block.died = ++clock_;
  block.trace = std::move(trace);
  // Before anything that can run out of memory.
  for (Watch* watch : block.watches) {
    ++watch->list->new_deaths_;
  }
  if (!block.watches.empty()) {
    countDeadInput(block, static_cast<int>(block.watches.size()));
  }
}

void AllocationTable::markFreed(const BlockPtr& block, Trace trace) {
  (block->memory == MemoryKind::Cached ? cached_ : foreign_).erase(*block);
  markDead(*block, std::move(trace));
  if (!open_captures_.empty()) {
    unindexed_freed_.push_back(block);
    // Indexing drops the blocks that later ones have replaced.
    if (unindexed_freed_.size() >= kMostUnindexedFrees) {
      indexFreed();
    }
  }
}

void AllocationTable::countDeadInput(const Block& dead, int change) {
  // A decrease allocates nothing, since destructors come here.
  if (change > 0) {
    dead_input_addresses_[dead.address] += change;
  } else if (
      const auto found = dead_input_addresses_.find(dead.address);
      found != dead_input_addresses_.end() && (found->second += change) <= 0) {
    dead_input_addresses_.erase(found);
  }
  updateAdmittedPool();
}

BlockPtr AllocationTable::mapped(const Allocation& segment, PoolId pool) {
  const std::lock_guard lock(mutex_);
  auto block =
      std::make_shared<Block>(segment, MemoryKind::Segment, pool, ++clock_);
  segments_.insert(block);
  return block;
}

void AllocationTable::forgetSegment(const Block& segment) {
  const std::lock_guard lock(mutex_);
  segments_.erase(segment);
}

BlockPtr AllocationTable::mappingOf(const Allocation& range) {
  const std::lock_guard lock(mutex_);
  const BlockPtr segment = segments_.containing(range.address);
  if (!segment) {
    return nullptr;
  }
  std::weak_ptr<Block>& known = mappings_[{range.address, range.size}];
  BlockPtr block = known.lock();
  if (!block) {
    known = block = std::make_shared<Block>(
        range, MemoryKind::Segment, segment->pool, ++clock_);
  }
  return block;
}

std::vector<BlockPtr> AllocationTable::takeMappingsIn(
    Address begin,
    Address end) {
  std::vector<BlockPtr> taken;
  for (auto next = mappings_.begin(); next != mappings_.end();) {
    const auto [address, size] = next->first;
    if (address < end && begin < address + size) {
      if (BlockPtr block = next->second.lock()) {
        taken.push_back(std::move(block));
      }
    } else if (!next->second.expired()) {
      ++next;
      continue;
    }
    next = mappings_.erase(next);
  }
  return taken;
}

void AllocationTable::unmapped(Address address, size_t size) {
  const Address end = address + size;
  std::vector<BlockPtr> watched;
  {
    const std::lock_guard lock(mutex_);
    if (during_snapshot_) {
      during_snapshot_->segments.insert(address);
    }
    for (const BlockPtr& segment : segments_.takeOverlapping(address, end)) {
      // An expandable segment can lose its middle.
      const auto keep = [&](Address from, Address to) {
        if (from < to) {
          segments_.insert(
              std::make_shared<Block>(
                  Allocation{from, to - from, segment->device, segment->stream},
                  MemoryKind::Segment,
                  segment->pool,
                  ++clock_));
        }
      };
      keep(segment->address, address);
      keep(end, segment->end());
      markDead(*segment, {});
    }
    watched = takeMappingsIn(address, end);
  }
  if (!watched.empty()) {
    const Trace trace = captureTrace();
    const std::lock_guard lock(mutex_);
    for (const BlockPtr& mapping : watched) {
      markDead(*mapping, trace);
    }
  }
}

void AllocationTable::beginSnapshot() {
  const std::lock_guard lock(mutex_);
  indexAll();
  during_snapshot_.emplace();
  updateAdmittedPool();
}

void AllocationTable::finishSnapshot(const AllocatorSnapshot& snapshot) {
  const std::lock_guard lock(mutex_);
  const Changes changes = std::move(during_snapshot_).value_or(Changes{});
  during_snapshot_.reset();
  updateAdmittedPool();
  for (const auto& [segment, pool] : snapshot.segments) {
    if (changes.segments.count(segment.address) == 0 &&
        !segments_.containing(segment.address)) {
      segments_.insert(
          std::make_shared<Block>(
              segment, MemoryKind::Segment, pool, ++clock_));
    }
  }
  for (const Allocation& block : snapshot.blocks) {
    if (changes.blocks.count(block.address) == 0 &&
        !cached_.containing(block.address)) {
      unindexed_.emplace(block.address, block);
    }
  }
}

BlockPtr AllocationTable::addForeign(
    const Allocation& allocation,
    MemoryKind kind,
    PoolId id) {
  const std::lock_guard lock(mutex_);
  auto block = std::make_shared<Block>(allocation, kind, id, ++clock_);
  foreign_.insert(block);
  return block;
}

void AllocationTable::foreignFreed(const BlockPtr& block) {
  std::unique_lock<std::mutex> lock(mutex_);
  markFreed(block, traceIfNeeded(*block, lock));
}

void AllocationTable::assignPool(Block& block, PoolId pool) {
  const std::lock_guard lock(mutex_);
  block.pool = pool;
}

Trace AllocationTable::traceOf(const Block& block) {
  const std::lock_guard lock(mutex_);
  return block.trace;
}

BlockPtr AllocationTable::alreadyFreed(const Allocation& allocation) {
  const std::lock_guard lock(mutex_);
  auto block = std::make_shared<Block>(
      allocation, MemoryKind::Cached, kDefaultPool, ++clock_);
  markFreed(block, {});
  return block;
}

Tick AllocationTable::openCapture() {
  const std::lock_guard lock(mutex_);
  indexAll();
  const Tick opened = ++clock_;
  open_captures_.try_emplace(opened);
  updateAdmittedPool();
  return opened;
}

std::vector<BlockPtr> AllocationTable::takePoolBirths(Tick opened) {
  const std::lock_guard lock(mutex_);
  return std::exchange(open_captures_.at(opened), {});
}

void AllocationTable::closeCapture(Tick opened) {
  const std::lock_guard lock(mutex_);
  open_captures_.erase(opened);
  updateAdmittedPool();
  if (open_captures_.empty()) {
    freed_in_capture_.clear();
    unindexed_freed_.clear();
  }
}

AllocationTable::Location AllocationTable::locate(
    Address address,
    Tick freed_after) {
  const std::lock_guard lock(mutex_);
  BlockPtr block = cached_.containing(address);
  if (!block) {
    indexAll();
    block = cached_.containing(address);
  }
  if (!block) {
    block = foreign_.containing(address);
  }
  if (!block) {
    indexFreed();
    block = freed_in_capture_.containing(address);
    if (!block || block->died <= freed_after) {
      block = segments_.containing(address);
    }
  }
  const PoolId pool = block ? block->pool : kDefaultPool;
  return {std::move(block), pool};
}

std::vector<Allocation> AllocationTable::liveBlocksOf(
    PoolId pool,
    Tick born_after) {
  const std::lock_guard lock(mutex_);
  indexAll();
  std::vector<Allocation> found;
  for (const BlockIndex* index : {&cached_, &foreign_}) {
    for (const auto& [address, block] : *index) {
      if (block->pool == pool && block->born > born_after) {
        found.push_back(*block);
      }
    }
  }
  return found;
}

BlockPtr AllocationTable::segmentAt(Address address) {
  const std::lock_guard lock(mutex_);
  return segments_.containing(address);
}

Holder AllocationTable::holderOf(const Block& dead) {
  const BlockPtr block = locate(dead.address).block;
  const bool was_cached =
      dead.memory == MemoryKind::Cached || dead.memory == MemoryKind::Segment;
  if (block && block->memory != MemoryKind::Segment) {
    const std::lock_guard lock(mutex_);
    return {
        Holder::State::Allocated, block->address, block->size, block->trace};
  }
  Holder holder;
  if (was_cached) {
    holder.state = block ? Holder::State::Cached : Holder::State::Returned;
  }
  return holder;
}

} // namespace c10::cuda::liveness
