#pragma once

#include <c10/cuda/liveness/WatchList.h>

#include <gtest/gtest.h>

namespace c10::cuda::liveness::test {

constexpr size_t kUnit = 512;
constexpr PoolId kPoolA{0, 1};
constexpr PoolId kPoolB{0, 2};

// The first units of the Machine's three segments, and a unit in none.
constexpr size_t kSegmentUnits = 1000;
constexpr size_t kInA = kSegmentUnits;
constexpr size_t kInB = 2 * kSegmentUnits;
constexpr size_t kUnmapped = 3 * kSegmentUnits;

constexpr Address at(size_t unit) {
  return (Address{1} << 46) + unit * kUnit;
}

inline Allocation units(size_t first, size_t count = 1) {
  return {at(first), count * kUnit};
}

struct ListedUses : UseSource {
  Use use(uint32_t index) const override {
    return uses.at(index).first;
  }
  WeakStorage owner(uint32_t index) const override {
    return uses.at(index).second;
  }

  std::vector<std::pair<Use, WeakStorage>> uses;
};

// A watch list that is given its uses, with no capture.
struct Graph : ListedUses, WatchList {
  explicit Graph(AllocationTable& table) : WatchList(table, *this) {}

  void add(const BlockPtr& block, Use use, WeakStorage owner = {}) {
    uses.emplace_back(std::move(use), std::move(owner));
    WatchList::add(block, uses.size() - 1);
  }
};

// An allocator with a segment in each of three pools, and one graph.
struct Machine {
  Machine() {
    table.mapped(units(0, kSegmentUnits), kDefaultPool);
    table.mapped(units(kInA, kSegmentUnits), kPoolA);
    table.mapped(units(kInB, kSegmentUnits), kPoolB);
  }

  BlockPtr allocate(size_t first, size_t count = 1) {
    table.allocated(units(first, count));
    return table.locate(at(first));
  }

  AllocationTable table;
  Graph graph{table};
};

inline bool isAllocated(AllocationTable& table, Address address) {
  const BlockPtr block = table.locate(address);
  return block && block->memory != MemoryKind::Segment;
}

using Addresses = std::vector<Address>;

inline Addresses inputsOf(WatchList& graph) {
  Addresses addresses;
  for (const Input& input : graph.inputs()) {
    addresses.push_back(input.address);
  }
  return addresses;
}

inline std::vector<Finding> findingsOf(WatchList& graph) {
  std::vector<Finding> findings;
  graph.appendDead(findings);
  return findings;
}

inline Addresses deadIn(WatchList& graph) {
  Addresses addresses;
  for (const Finding& finding : findingsOf(graph)) {
    addresses.push_back(finding.input.address);
  }
  return addresses;
}

} // namespace c10::cuda::liveness::test
