#include <c10/cuda/liveness/WatchList.h>

#include <c10/cuda/liveness/CauseOfFree.h>
#include <c10/cuda/liveness/DeleterHook.h>

#include <algorithm>
#include <list>

namespace c10::cuda::liveness {
namespace {

// The block that the dead block's own storage has regrown at its address.
BlockPtr findRegrown(
    AllocationTable& table,
    const Block& dead,
    const Watch& watch) {
  BlockPtr block = table.locate(dead.address).block;
  if (block && block->memory == MemoryKind::Segment) {
    block = nullptr;
  }
  if (watch.owner) {
    const auto storage = watch.owner->lock();
    if (!storage || addressOf(*storage) != dead.address) {
      return nullptr;
    }
    if (!block) {
      block = watchStorage(table, *storage, dead.memory, kDefaultPool);
    }
  } else if (block) {
    // No op showed us the storage. One that was resized away, and one that was
    // resized into the same place, are taken to be the same.
    if (!isInResize(table.traceOf(dead)) ||
        !isInResize(table.traceOf(*block))) {
      return nullptr;
    }
  }
  const bool fits =
      block && block->address == dead.address && block->size >= dead.size;
  return fits ? block : nullptr;
}

bool isUnusual(const Block& block) {
  return block.memory != MemoryKind::Cached || block.pool != kDefaultPool;
}

} // namespace

Input describe(const Block& block, ArrayRef<Use> uses) {
  return {
      block.born,
      block.address,
      block.size,
      block.device,
      block.memory,
      block.pool,
      block.died == 0,
      uses.vec()};
}

WatchList::~WatchList() {
  clear();
}

void WatchList::countNewDeath(const Watch& watch, int change) {
  if (watch.block->died != 0 && !watch.dismissed) {
    new_deaths_ += change;
    table_.countDeadInput(*watch.block, change);
  }
}

void WatchList::setDismissed(const std::set<uint64_t>& ids) {
  const std::lock_guard lock(table_.mutex_);
  for (auto& [block, watch] : watches_) {
    if (block->died != 0) {
      countNewDeath(watch, -1);
      watch.dismissed = ids.count(block->born) != 0;
      countNewDeath(watch, 1);
    }
  }
}

void WatchList::link(Watch& watch, const BlockPtr& block) {
  watch.list = this;
  watch.block = block;
  watch.slot = block->watches.size();
  watch.dismissed = false;
  newest_ = std::max(newest_, block->born);
  has_unusual_ = has_unusual_ || isUnusual(*block);
  block->watches.push_back(&watch);
  countNewDeath(watch, 1);
}

WatchList::Watches::node_type WatchList::unlink(Watches::iterator position) {
  const Watch& watch = position->second;
  auto& siblings = watch.block->watches;
  siblings.back()->slot = watch.slot;
  siblings[watch.slot] = siblings.back();
  siblings.pop_back();
  countNewDeath(watch, -1);
  return watches_.extract(position);
}

void WatchList::add(const BlockPtr& block, Use use, const WeakStorage& owner) {
  const std::lock_guard lock(table_.mutex_);
  const auto [position, is_new] = watches_.try_emplace(block.get());
  Watch& watch = position->second;
  if (is_new) {
    watch.order = next_order_++;
    link(watch, block);
  }
  watch.uses.push_back(std::move(use));
  if (!watch.owner) {
    watch.owner = owner;
  }
}

void WatchList::expect(ArrayRef<Address> addresses, size_t in_all) {
  const std::lock_guard lock(table_.mutex_);
  if (watches_.size() + in_all > watches_.bucket_count()) {
    watches_.reserve(2 * (watches_.size() + in_all));
  }
  table_.cached_.prefetchStartingAt(addresses);
}

std::optional<WatchList::UseKey> WatchList::firstUseOf(const Block& block) {
  const std::lock_guard lock(table_.mutex_);
  const auto found =
      block.watches.empty() ? watches_.end() : watches_.find(&block);
  if (found == watches_.end() || found->second.uses.empty()) {
    return std::nullopt;
  }
  const Use& use = found->second.uses.front();
  return UseKey{use.address, use.kernel.data(), use.op.data()};
}

void WatchList::dropUnusualIf(function_ref<bool(const Block&)> unwanted) {
  // Destroyed after the lock is released, with the weak references in it.
  std::list<Watches::node_type> dropped;
  const std::lock_guard lock(table_.mutex_);
  for (auto next = watches_.begin(); has_unusual_ && next != watches_.end();) {
    const auto position = next++;
    if (isUnusual(*position->first) && unwanted(*position->first)) {
      auto& room = dropped.emplace_back();
      room = unlink(position);
    }
  }
}

void WatchList::dropPool(PoolId pool) {
  dropUnusualIf([&](const Block& block) {
    return pool != kDefaultPool && block.pool == pool;
  });
}

// It allocates no list, as the destructor calls it.
void WatchList::clear() {
  while (true) {
    Watches::node_type dropped;
    const std::lock_guard lock(table_.mutex_);
    if (watches_.empty()) {
      return;
    }
    dropped = unlink(watches_.begin());
  }
}

std::vector<Watch> WatchList::copyDead(bool only_new) {
  std::vector<Watch> dead;
  if (!only_new || hasNewDeaths()) {
    const std::lock_guard lock(table_.mutex_);
    for (const Watch* watch : byFirstUse([&](const Watch& each) {
           return each.block->died != 0 && !(only_new && each.dismissed);
         })) {
      dead.push_back(*watch);
    }
  }
  return dead;
}

void WatchList::reviveRegrownStorages(bool only_new) {
  for (const Watch& copy : copyDead(only_new)) {
    const BlockPtr regrown = findRegrown(table_, *copy.block, copy);
    if (!regrown) {
      continue;
    }
    Watches::node_type old;
    const std::lock_guard lock(table_.mutex_);
    const auto position = watches_.find(copy.block.get());
    if (position == watches_.end()) {
      continue;
    }
    // The node is reused, since a program may come here at every step.
    old = unlink(position);
    old.key() = regrown.get();
    auto [now, is_new, refused] = watches_.insert(std::move(old));
    old = std::move(refused);
    Watch& watch = now->second;
    if (is_new) {
      link(watch, regrown);
      continue;
    }
    watch.order = copy.order;
    watch.uses.insert(watch.uses.begin(), copy.uses.begin(), copy.uses.end());
    if (!watch.owner) {
      watch.owner = copy.owner;
    }
  }
}

std::vector<const Watch*> WatchList::byFirstUse(
    function_ref<bool(const Watch&)> wanted) const {
  std::vector<const Watch*> watches;
  for (const auto& [block, watch] : watches_) {
    if (wanted(watch)) {
      watches.push_back(&watch);
    }
  }
  std::sort(watches.begin(), watches.end(), [](auto* left, auto* right) {
    return left->order < right->order;
  });
  return watches;
}

std::vector<Input> WatchList::inputs() {
  reviveRegrownStorages(/*only_new=*/false);
  std::vector<Input> inputs;
  const std::lock_guard lock(table_.mutex_);
  for (const Watch* watch : byFirstUse([](auto&) { return true; })) {
    inputs.push_back(describe(*watch->block, watch->uses));
  }
  return inputs;
}

std::vector<Address> WatchList::addressesBornAfter(Tick time) {
  std::vector<Address> addresses;
  const std::lock_guard lock(table_.mutex_);
  if (newest_ <= time) {
    return addresses;
  }
  for (const auto& [block, watch] : watches_) {
    if (block->born > time) {
      addresses.push_back(block->address);
      for (const Use& use : watch.uses) {
        addresses.push_back(use.address);
      }
    }
  }
  return addresses;
}

std::optional<Input> WatchList::liveInputAt(Address address) {
  const BlockPtr block = table_.locate(address).block;
  const std::lock_guard lock(table_.mutex_);
  const auto found = watches_.find(block.get());
  return found != watches_.end()
      ? std::optional(describe(*block, found->second.uses))
      : std::nullopt;
}

void WatchList::appendDead(
    std::vector<Finding>& out,
    bool only_new,
    const Diagnosis* diagnosis) {
  reviveRegrownStorages(only_new);
  for (const Watch& dead : copyDead(only_new)) {
    Finding finding{diagnosis, describe(*dead.block, dead.uses)};
    finding.event = table_.traceOf(*dead.block);
    finding.holder = table_.holderOf(*dead.block);
    if (diagnosis == nullptr) {
      finding.diagnosis =
          &diagnoseFree(finding, dead.owner && !dead.owner->expired());
    }
    out.push_back(std::move(finding));
  }
}

} // namespace c10::cuda::liveness
