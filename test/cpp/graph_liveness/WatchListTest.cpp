#include "Fixtures.h"

#include <deque>

namespace c10::cuda::liveness::test {
namespace {

TEST(WatchList, OnlyTheDeathOfAnInputRaisesTheFlag) {
  Machine m;
  m.graph.add(m.allocate(0), {});
  m.allocate(1);
  m.table.freed(at(1));
  EXPECT_FALSE(m.graph.hasNewDeaths());
  EXPECT_TRUE(deadIn(m.graph).empty());
  m.table.freed(at(0));
  EXPECT_TRUE(m.graph.hasNewDeaths());
  EXPECT_EQ(deadIn(m.graph), Addresses{at(0)});
  const Finding finding = findingsOf(m.graph).at(0);
  EXPECT_EQ(finding.diagnosis->cause, "deleted");
  EXPECT_NE(finding.event.native, nullptr);
}

TEST(WatchList, ListsEachBlockOnceInOrderOfFirstUse) {
  Machine m;
  const BlockPtr first = m.allocate(5);
  m.graph.add(first, {});
  m.graph.add(m.allocate(9), {});
  m.graph.add(m.allocate(1), {});
  m.graph.add(first, {at(5) + 8});
  EXPECT_EQ(inputsOf(m.graph), (Addresses{at(5), at(9), at(1)}));
  EXPECT_EQ(m.graph.inputs().at(0).uses.size(), 2);
}

TEST(WatchList, OnlyTheDeathsThatWereReportedAreDismissed) {
  Machine m;
  m.graph.add(m.allocate(0), {});
  m.graph.add(m.allocate(1), {});
  m.table.freed(at(0));
  const uint64_t first = findingsOf(m.graph).at(0).input.id;
  m.table.freed(at(1));
  m.graph.setDismissed({first});
  std::vector<Finding> news;
  m.graph.appendDead(news, /*only_new=*/true);
  ASSERT_EQ(news.size(), 1);
  EXPECT_EQ(news[0].input.address, at(1));
  EXPECT_TRUE(m.graph.hasNewDeaths());
  m.graph.setDismissed({first, news[0].input.id});
  EXPECT_FALSE(m.graph.hasNewDeaths());
  m.graph.setDismissed({});
  EXPECT_TRUE(m.graph.hasNewDeaths());
  EXPECT_EQ(deadIn(m.graph).size(), 2);
}

TEST(WatchList, GraphsShareABlockAndLeaveInAnyOrder) {
  Machine m;
  const BlockPtr block = m.allocate(0);
  std::deque<Graph> graphs;
  for (int i = 0; i < 5; ++i) {
    graphs.emplace_back(m.table).add(block, {});
  }
  graphs.pop_front();
  graphs.pop_back();
  m.table.freed(at(0));
  for (const WatchList& graph : graphs) {
    EXPECT_TRUE(graph.hasNewDeaths());
  }
  graphs.clear();
  EXPECT_TRUE(block->watches.empty());
}

TEST(WatchList, SaysWhatHoldsTheAddressNow) {
  Machine m;
  const auto holder = [&] { return findingsOf(m.graph).at(0).holder; };
  m.graph.add(m.allocate(0), {});
  m.table.freed(at(0));
  EXPECT_EQ(holder().state, Holder::State::Cached);
  m.table.allocated(units(0, 2));
  EXPECT_EQ(holder().state, Holder::State::Allocated);
  EXPECT_EQ(holder().size, 2 * kUnit);
  EXPECT_NE(holder().allocated_at.native, nullptr);
  m.table.freed(at(0));
  m.table.unmapped(at(0), kSegmentUnits * kUnit);
  EXPECT_EQ(holder().state, Holder::State::Returned);
}

TEST(WatchList, TellsCausesApart) {
  Machine m;
  const Storage owner = storageOver(deviceMemory(at(1)));
  Use workspace;
  workspace.evidence = Evidence::Workspace;
  const BlockPtr imported =
      m.table.addForeign(units(kUnmapped), MemoryKind::Imported, kDefaultPool);
  m.graph.add(m.allocate(0), workspace);
  m.graph.add(m.allocate(1), {}, weak(owner));
  m.graph.add(m.allocate(kInA), {});
  m.graph.add(imported, {});
  for (const Address address : {at(0), at(1), at(kInA)}) {
    m.table.freed(address);
  }
  m.table.foreignFreed(imported);
  const auto findings = findingsOf(m.graph);
  EXPECT_EQ(findings.at(0).diagnosis->cause, "workspace-cleared");
  EXPECT_EQ(findings.at(1).diagnosis->cause, "resized");
  EXPECT_EQ(findings.at(2).diagnosis->cause, "pool-released");
  EXPECT_EQ(findings.at(3).diagnosis->cause, "import-released");
}

// Whether a block of two units lives again once its storage is at `home` and
// `size` units are allocated in its place.
bool revives(Address home, size_t size) {
  Machine m;
  const Storage owner = storageOver(deviceMemory(at(0)));
  m.graph.add(m.allocate(0, 2), {}, weak(owner));
  m.table.freed(at(0));
  m.table.allocated(units(0, size));
  owner.set_data_ptr_noswap(deviceMemory(home));
  const bool revived = deadIn(m.graph).empty();
  m.table.freed(at(0));
  EXPECT_EQ(deadIn(m.graph), Addresses{at(0)});
  return revived;
}

TEST(WatchList, OnlyTheSameStorageRegrownInPlaceRevivesABlock) {
  EXPECT_TRUE(revives(at(0), 2));
  EXPECT_TRUE(revives(at(0), 3));
  EXPECT_FALSE(revives(at(0), 1));
  EXPECT_FALSE(revives(at(7), 2));
}

} // namespace
} // namespace c10::cuda::liveness::test
