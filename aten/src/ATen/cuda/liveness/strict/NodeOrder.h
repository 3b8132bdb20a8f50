#pragma once

#include <ATen/cuda/liveness/record/Record.h>

#include <unordered_map>

namespace c10::cuda::liveness {

// Tells whether two nodes of a graph can run at once. It covers the graph with
// chains, so it costs the number of nodes times the graph's width.
class NodeOrder {
 public:
  explicit NodeOrder(const Record& record);

  // No edge leads from either to the other.
  bool areUnordered(const void* left, const void* right) const;
  // A programmatic edge lets a kernel start before the last one has ended.
  bool endsBeforeStartOf(const void* earlier, const void* later) const;

 private:
  struct Position {
    SmallVector<const void*, 1> before;
    // Those that wait for its end.
    SmallVector<const void*, 1> after_end;
    size_t chain = 0;
    // How many nodes of each chain lead to this one. Empty until it is placed.
    SmallVector<uint32_t, 4> done;

    bool follows(const Position& other) const {
      return other.chain < done.size() &&
          done[other.chain] >= other.done[other.chain];
    }
  };

  void place(Position& position);

  std::unordered_map<const void*, Position> positions_;
  std::vector<uint32_t> lengths_;
};

} // namespace c10::cuda::liveness
