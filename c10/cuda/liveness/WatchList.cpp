#include <c10/cuda/liveness/WatchList.h>

#include <c10/cuda/liveness/Death.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Lock.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

void sortByFirstUse(std::vector<const Watch*>& watches) {
  std::sort(watches.begin(), watches.end(), [](auto* left, auto* right) {
    return left->order < right->order;
  });
}

// The block that the dead block's own storage has regrown at its address.
BlockPtr findRegrown(Ledger& ledger, const Block& dead, const Watch& watch) {
  BlockPtr block = ledger.locate(dead.address).block;
  if (block && block->memory == MemoryKind::Segment) {
    block = nullptr;
  }
  if (watch.owner) {
    const auto storage = watch.owner->lock();
    if (!storage || addressOf(*storage) != dead.address) {
      return nullptr;
    }
    if (!block) {
      block = watchStorage(ledger, *storage, dead.memory, kDefaultPool);
    }
  } else if (block) {
    // No op showed us the storage. One that was resized away, and one that was
    // resized into the same place, are taken to be the same.
    Trace freed_at;
    Trace allocated_at;
    {
      StateLock lock;
      freed_at = dead.trace;
      allocated_at = block->trace;
    }
    if (!isInResize(freed_at) || !isInResize(allocated_at)) {
      return nullptr;
    }
  }
  const bool fits =
      block && block->address == dead.address && block->size >= dead.size;
  return fits ? block : nullptr;
}

} // namespace

Input describe(const Block& block, std::vector<Use> uses) {
  return {
      block.born,
      block.address,
      block.size,
      block.device,
      block.memory,
      block.pool,
      block.died == 0,
      std::move(uses)};
}

WatchList::~WatchList() {
  clear();
  setFlag(false);
}

void WatchList::setFlag(bool raised) {
  if (flag_.exchange(raised) != raised) {
    ledger_.alerts() += raised ? 1 : -1;
  }
}

void WatchList::noteDeath() {
  ++deaths_;
  setFlag(true);
}

void WatchList::acknowledge(uint64_t seen) {
  StateLock lock;
  setFlag(deaths_ != seen);
}

Watch& WatchList::link(const BlockPtr& block) {
  auto [position, is_new] = watches_.try_emplace(block.get());
  Watch& watch = position->second;
  if (is_new) {
    watch.list = this;
    watch.block = block;
    watch.slot = block->watches.size();
    watch.order = next_order_++;
    newest_ = std::max(newest_.load(), block->born);
    block->watches.push_back(&watch);
    if (block->died != 0) {
      ledger_.await(*block, 1);
      noteDeath();
    }
  }
  return watch;
}

WatchList::Watches::node_type WatchList::unlink(Watches::iterator position) {
  const Watch& watch = position->second;
  auto& siblings = watch.block->watches;
  siblings.back()->slot = watch.slot;
  siblings[watch.slot] = siblings.back();
  siblings.pop_back();
  if (watch.block->died != 0) {
    ledger_.await(*watch.block, -1);
  }
  return watches_.extract(position);
}

void WatchList::add(const BlockPtr& block, Use use, const WeakStorage& owner) {
  StateLock lock;
  Watch& watch = link(block);
  watch.uses.push_back(std::move(use));
  if (!watch.owner) {
    watch.owner = owner;
  }
}

void WatchList::dropIf(function_ref<bool(const Block&)> unwanted) {
  // Destroyed after the lock is released, with the weak references in it.
  std::vector<Watches::node_type> dropped;
  StateLock lock;
  for (auto next = watches_.begin(); next != watches_.end();) {
    const auto position = next++;
    if (unwanted(*position->second.block)) {
      dropped.push_back(unlink(position));
    }
  }
}

void WatchList::dropPool(PoolId pool) {
  dropIf([&](const Block& block) { return block.pool == pool; });
}

void WatchList::clear() {
  dropIf([](const Block&) { return true; });
}

void WatchList::reviveRegrownStorages() {
  std::vector<Watch> dead;
  {
    StateLock lock;
    for (const auto& [block, watch] : watches_) {
      if (block->died != 0) {
        dead.push_back({this, watch.block, 0, 0, {}, watch.owner});
      }
    }
  }
  for (const Watch& copy : dead) {
    const BlockPtr regrown = findRegrown(ledger_, *copy.block, copy);
    if (!regrown) {
      continue;
    }
    Watches::node_type old;
    StateLock lock;
    const auto position = watches_.find(copy.block.get());
    if (position != watches_.end()) {
      old = unlink(position);
      Watch& watch = link(regrown);
      watch.order = old.mapped().order;
      const auto& uses = old.mapped().uses;
      watch.uses.insert(watch.uses.begin(), uses.begin(), uses.end());
      if (!watch.owner) {
        watch.owner = copy.owner;
      }
    }
  }
}

std::vector<Input> WatchList::inputs() {
  if (deaths_ != 0) {
    reviveRegrownStorages();
  }
  std::vector<const Watch*> watches;
  std::vector<Input> inputs;
  StateLock lock;
  watches.reserve(watches_.size());
  for (const auto& entry : watches_) {
    watches.push_back(&entry.second);
  }
  sortByFirstUse(watches);
  inputs.reserve(watches.size());
  for (const Watch* watch : watches) {
    inputs.push_back(describe(*watch->block, watch->uses));
  }
  return inputs;
}

std::vector<Finding> WatchList::deadInputs() {
  std::vector<Finding> findings;
  if (deaths_ == 0) {
    return findings;
  }
  reviveRegrownStorages();
  std::vector<std::pair<BlockPtr, bool>> blocks;
  {
    std::vector<const Watch*> dead;
    StateLock lock;
    for (const auto& [block, watch] : watches_) {
      if (block->died != 0) {
        dead.push_back(&watch);
      }
    }
    sortByFirstUse(dead);
    for (const Watch* watch : dead) {
      const Block& block = *watch->block;
      findings.push_back(
          {nullptr, describe(block, watch->uses), block.trace, {}});
      blocks.emplace_back(
          watch->block, watch->owner && !watch->owner->expired());
    }
  }
  for (size_t i = 0; i < findings.size(); ++i) {
    const auto& [block, owner_lives] = blocks[i];
    findings[i].diagnosis = &diagnoseDeath(findings[i], owner_lives);
    findings[i].holder = ledger_.holderOf(*block);
  }
  return findings;
}

} // namespace c10::cuda::liveness
