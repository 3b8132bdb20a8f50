#include <c10/cuda/liveness/AllocationTable.h>

#include <c10/cuda/liveness/Stacks.h>
#include <c10/cuda/liveness/WatchList.h>

namespace c10::cuda::liveness {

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

void AllocationTable::noteBirth(const BlockPtr& block) {
  for (auto& [opened, history] : open_captures_) {
    history.add(block);
  }
}

void AllocationTable::updateAdmittedPool() {
  const bool quiet = open_captures_.empty() && dead_input_addresses_.empty() &&
      !during_snapshot_;
  admitted_ = quiet ? kAnyPool : kNoPool;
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
    noteBirth(block);
    if (!replaces_input) {
      return;
    }
  }
  const Trace trace = captureTraceOfFree();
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
  Trace trace = captureTraceOfFree();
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
  for (const auto& [list, watch] : block.watches) {
    ++list->new_deaths_;
  }
  if (!block.watches.empty()) {
    countDeadInput(block, static_cast<int>(block.watches.size()));
  }
}

void AllocationTable::markFreed(const BlockPtr& block, Trace trace) {
  (block->memory == MemoryKind::Cached ? cached_ : foreign_).erase(*block);
  markDead(*block, std::move(trace));
  for (auto& [opened, history] : open_captures_) {
    if (block->born < opened) {
      history.add(block);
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

void AllocationTable::unmapped(Address address, size_t size) {
  const Address end = address + size;
  std::unique_lock<std::mutex> lock(mutex_);
  if (during_snapshot_) {
    during_snapshot_->segments.insert(address);
  }
  for (const BlockPtr& segment : segments_.takeOverlapping(address, end)) {
    // An expandable segment can lose its middle.
    for (const auto& [from, to] :
         {std::pair(segment->address, address), {end, segment->end()}}) {
      if (from < to) {
        const Allocation rest{from, to - from, segment->device};
        segments_.insert(
            std::make_shared<Block>(
                rest, MemoryKind::Segment, segment->pool, ++clock_));
      }
    }
    markDead(*segment, {});
  }
  std::vector<BlockPtr> lost;
  for (auto next = mappings_.begin(); next != mappings_.end();) {
    const BlockPtr block = next->second.lock();
    const bool is_lost =
        block && block->address < end && address < block->end();
    if (is_lost) {
      lost.push_back(block);
    }
    next = is_lost || !block ? mappings_.erase(next) : std::next(next);
  }
  lock.unlock();
  const Trace trace = lost.empty() ? Trace() : captureTraceOfFree();
  lock.lock();
  for (const BlockPtr& mapping : lost) {
    markDead(*mapping, trace);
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
  noteBirth(block);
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
  markDead(*block, {});
  return block;
}

Tick AllocationTable::openCapture(std::optional<PoolId> ignored) {
  const std::lock_guard lock(mutex_);
  admitted_ = kNoPool;
  indexAll();
  const Tick opened = ++clock_;
  open_captures_.try_emplace(opened);
  if (ignored && open_captures_.size() == 1) {
    admitted_ = codeOf(*ignored);
  }
  return opened;
}

History AllocationTable::closeCapture(Tick opened) {
  const std::lock_guard lock(mutex_);
  auto entry = open_captures_.extract(opened);
  updateAdmittedPool();
  return entry ? std::move(entry.mapped()) : History();
}

std::pair<BlockPtr, bool> AllocationTable::during(
    Tick opened,
    Address address,
    Tick after,
    Tick by) {
  const std::lock_guard lock(mutex_);
  return open_captures_.at(opened).during(address, after, by);
}

BlockPtr AllocationTable::locate(Address address) {
  const std::lock_guard lock(mutex_);
  if (const BlockPtr& block = cached_.containing(address)) {
    return block;
  }
  indexAll();
  for (const BlockIndex* index : {&cached_, &foreign_, &segments_}) {
    if (const BlockPtr& block = index->containing(address)) {
      return block;
    }
  }
  return nullptr;
}

std::vector<Allocation> AllocationTable::liveBlocksOf(
    PoolId pool,
    Tick born_after) {
  const std::lock_guard lock(mutex_);
  indexAll();
  std::vector<Allocation> found;
  for (const BlockIndex* index : {&cached_, &foreign_}) {
    for (const auto& [address, block] : index->blocks()) {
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
  const BlockPtr block = locate(dead.address);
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
