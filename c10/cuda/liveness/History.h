#pragma once

#include <c10/cuda/liveness/BlockIndex.h>

#include <algorithm>

namespace c10::cuda::liveness {

// The blocks that were born or died during a capture, whose nodes are read only
// when it ends. Not thread safe.
class History {
 public:
  // Blocks that start at one address must come in the order of their births.
  void add(const BlockPtr& block) {
    lives_[block->address].push_back(block);
    largest_ = std::max(largest_, block->size);
  }

  // Of the blocks that held the address at some time from `after` to `by`, the
  // last one, and whether there was another.
  std::pair<BlockPtr, bool> during(Address address, Tick after, Tick by) const {
    BlockPtr last;
    size_t count = 0;
    auto next = std::make_reverse_iterator(lives_.upper_bound(address));
    for (; next != lives_.rend() && address - next->first < largest_; ++next) {
      const std::vector<BlockPtr>& lives = next->second;
      auto life =
          std::partition_point(lives.rbegin(), lives.rend(), [&](auto& it) {
            return it->born > by;
          });
      for (; life != lives.rend() && !(*life)->diedBy(after); ++life) {
        if ((*life)->contains(address)) {
          last = last && last->born > (*life)->born ? last : *life;
          ++count;
        }
      }
      if (last && last->born <= after && !last->diedBy(by)) {
        break;
      }
    }
    return {last, count > 1};
  }

  const std::map<Address, std::vector<BlockPtr>>& lives() const {
    return lives_;
  }

 private:
  std::map<Address, std::vector<BlockPtr>> lives_;
  size_t largest_ = 0;
};

} // namespace c10::cuda::liveness
