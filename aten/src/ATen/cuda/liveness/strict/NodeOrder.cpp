#include <ATen/cuda/liveness/strict/NodeOrder.h>

#include <algorithm>

namespace c10::cuda::liveness {

NodeOrder::NodeOrder(const Record& record) {
  for (const auto& [from, to, is_full] : record.edges) {
    positions_[to].before.push_back(from);
    positions_[from].after_end.append(is_full ? 1 : 0, to);
  }
  std::vector<const void*> pending(
      record.handles.rbegin(), record.handles.rend());
  while (!pending.empty()) {
    Position& position = positions_[pending.back()];
    const size_t waiting = pending.size();
    for (const void* before : position.before) {
      if (positions_.at(before).done.empty()) {
        pending.push_back(before);
      }
    }
    if (pending.size() == waiting) {
      pending.pop_back();
      if (position.done.empty()) {
        place(position);
      }
    }
  }
}

// It goes on any chain whose last node it follows.
void NodeOrder::place(Position& position) {
  auto& done = position.done;
  for (const void* before : position.before) {
    const auto& other = positions_.at(before).done;
    done.resize(std::max(done.size(), other.size()));
    for (size_t i = 0; i < other.size(); ++i) {
      done[i] = std::max(done[i], other[i]);
    }
  }
  const auto* ended =
      std::mismatch(
          done.begin(), done.end(), lengths_.begin(), std::not_equal_to())
          .first;
  position.chain = ended != done.end() ? ended - done.begin() : lengths_.size();
  if (position.chain == lengths_.size()) {
    lengths_.push_back(0);
    done.resize(lengths_.size());
  }
  done[position.chain] = ++lengths_[position.chain];
}

bool NodeOrder::areUnordered(const void* left, const void* right) const {
  const Position& one = positions_.at(left);
  const Position& other = positions_.at(right);
  return !one.follows(other) && !other.follows(one);
}

bool NodeOrder::endsBeforeStartOf(const void* earlier, const void* later)
    const {
  const auto& waiting = positions_.at(earlier).after_end;
  return std::any_of(waiting.begin(), waiting.end(), [&](const void* node) {
    return positions_.at(later).follows(positions_.at(node));
  });
}

} // namespace c10::cuda::liveness
