#include <c10/cuda/liveness/WatchList.h>

#include <c10/cuda/liveness/CauseOfFree.h>
#include <c10/cuda/liveness/DeleterHook.h>

#include <algorithm>

namespace c10::cuda::liveness {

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

Watch* WatchList::find(const Block& block) const {
  const auto found = std::find_if(
      block.watches.rbegin(), block.watches.rend(), [&](const auto& entry) {
        return entry.first == this;
      });
  return found != block.watches.rend() ? found->second : nullptr;
}

void WatchList::countNewDeath(const Watch& watch, int change) {
  if (watch.block->died != 0 && !watch.dismissed) {
    new_deaths_ += change;
    table_.countDeadInput(*watch.block, change);
  }
}

void WatchList::link(Watch& watch, const BlockPtr& block) {
  block->watches.emplace_back(this, &watch);
  watch.block = block;
  watch.dismissed = false;
  countNewDeath(watch, 1);
}

void WatchList::unlink(Watch& watch) {
  auto& users = watch.block->watches;
  users.erase(std::find(users.begin(), users.end(), std::pair(this, &watch)));
  countNewDeath(watch, -1);
  watch.block = nullptr;
}

void WatchList::add(const BlockPtr& block, uint32_t use) {
  const std::lock_guard lock(table_.mutex_);
  if (Watch* known = find(*block)) {
    known->uses.push_back(use);
  } else {
    link(watches_.emplace_back(Watch{nullptr, {use}}), block);
  }
}

void WatchList::clear() {
  const std::lock_guard lock(table_.mutex_);
  for (Watch& watch : watches_) {
    if (watch.block) {
      unlink(watch);
    }
  }
  watches_.clear();
}

void WatchList::setDismissed(const std::set<uint64_t>& ids) {
  const std::lock_guard lock(table_.mutex_);
  for (Watch& watch : watches_) {
    if (watch.block && watch.block->died != 0) {
      countNewDeath(watch, -1);
      watch.dismissed = ids.count(watch.block->born) != 0;
      countNewDeath(watch, 1);
    }
  }
}

std::vector<Watch> WatchList::copyIf(function_ref<bool(const Watch&)> wanted) {
  std::vector<Watch> copies;
  const std::lock_guard lock(table_.mutex_);
  for (const Watch& watch : watches_) {
    if (watch.block && wanted(watch)) {
      copies.push_back(watch);
    }
  }
  return copies;
}

std::vector<Watch> WatchList::copyDead(bool only_new) {
  if (only_new && !hasNewDeaths()) {
    return {};
  }
  return copyIf([&](const Watch& watch) {
    return watch.block->died != 0 && !(only_new && watch.dismissed);
  });
}

Input WatchList::inputOf(const Watch& watch) const {
  std::vector<Use> uses;
  // The names are interned.
  std::set<std::tuple<Address, const void*, const void*>> seen;
  for (const uint32_t index : watch.uses) {
    Use use = source_.use(index);
    if (seen.emplace(use.address, use.op.data(), use.kernel.data()).second) {
      uses.push_back(std::move(use));
    }
  }
  return describe(*watch.block, std::move(uses));
}

WeakStorage WatchList::ownerOf(const Watch& watch) const {
  WeakStorage owner;
  for (size_t i = 0; !owner && i < watch.uses.size(); ++i) {
    owner = source_.owner(watch.uses[i]);
  }
  return owner;
}

// The block that the dead block's own storage has regrown at its address.
BlockPtr WatchList::findRegrown(const Watch& dead) {
  const Block& old = *dead.block;
  BlockPtr block = table_.locate(old.address);
  block = block && block->memory != MemoryKind::Segment ? block : nullptr;
  const WeakStorage owner = ownerOf(dead);
  if (owner) {
    const auto storage = owner->lock();
    if (!storage || addressOf(*storage) != old.address) {
      return nullptr;
    }
    block = block ? block : watchStorage(table_, *storage, old.memory, {});
  } else if (
      // No op showed us the storage. One that was resized away, and one that
      // was resized into the same place, may well be the same.
      !block || !isInResize(table_.traceOf(old)) ||
      !isInResize(table_.traceOf(*block))) {
    return nullptr;
  }
  const bool fits =
      block && block->address == old.address && block->size >= old.size;
  if (fits && !owner) {
    has_unproven_regrowth_ = true;
  }
  return fits ? block : nullptr;
}

void WatchList::reviveRegrownStorages(bool only_new) {
  for (const Watch& copy : copyDead(only_new)) {
    const BlockPtr regrown = findRegrown(copy);
    const std::lock_guard lock(table_.mutex_);
    Watch* watch = regrown ? find(*copy.block) : nullptr;
    if (watch == nullptr) {
      continue;
    }
    // The capture itself may have used the storage again after it regrew.
    if (Watch* later = find(*regrown)) {
      watch->uses.append(later->uses.begin(), later->uses.end());
      unlink(*later);
    }
    regrown->watches.reserve(regrown->watches.size() + 1);
    unlink(*watch);
    link(*watch, regrown);
  }
}

std::vector<Input> WatchList::inputs() {
  reviveRegrownStorages(/*only_new=*/false);
  std::vector<Input> inputs;
  for (const Watch& watch : copyIf([](const Watch&) { return true; })) {
    inputs.push_back(inputOf(watch));
  }
  return inputs;
}

std::optional<Input> WatchList::liveInputAt(Address address) {
  const BlockPtr block = table_.locate(address);
  std::unique_lock<std::mutex> lock(table_.mutex_);
  const Watch* found = block ? find(*block) : nullptr;
  const Watch copy = found != nullptr ? *found : Watch();
  lock.unlock();
  return copy.block ? std::optional(inputOf(copy)) : std::nullopt;
}

void WatchList::appendDead(
    std::vector<Finding>& out,
    bool only_new,
    const Diagnosis* diagnosis) {
  reviveRegrownStorages(only_new);
  for (const Watch& dead : copyDead(only_new)) {
    Finding finding{diagnosis, inputOf(dead), table_.traceOf(*dead.block)};
    finding.holder = table_.holderOf(*dead.block);
    if (diagnosis == nullptr) {
      const WeakStorage owner = ownerOf(dead);
      finding.diagnosis = &diagnoseFree(finding, owner && !owner->expired());
    }
    out.push_back(std::move(finding));
  }
}

} // namespace c10::cuda::liveness
