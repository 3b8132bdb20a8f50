#include "Machine.h"

namespace c10::cuda::liveness::test {
namespace {

TEST(AllocationTable, FindsABlockByAnyOfItsBytes) {
  Machine m;
  const BlockPtr block = m.allocate(10, 2);
  EXPECT_EQ(m.table.locate(at(12) - 1), block);
  EXPECT_FALSE(isAllocated(m.table, at(12)));
  EXPECT_FALSE(isAllocated(m.table, at(10) - 1));
  EXPECT_EQ(m.table.locate(at(kUnmapped)), nullptr);
}

TEST(AllocationTable, ABlockTakesItsSegmentsPool) {
  Machine m;
  EXPECT_EQ(m.allocate(kInA - 1)->pool, kDefaultPool);
  EXPECT_EQ(m.allocate(kInA)->pool, kPoolA);
}

TEST(AllocationTable, ReusedMemoryIsANewBlock) {
  Machine m;
  const BlockPtr first = m.allocate(0);
  m.table.freed(at(0));
  const BlockPtr second = m.allocate(0);
  EXPECT_NE(first->died, 0);
  EXPECT_EQ(second->died, 0);
  EXPECT_TRUE(second->born > first->died);
}

TEST(AllocationTable, IgnoresTheFreeOfAnUnknownAddress) {
  Machine m;
  const BlockPtr block = m.allocate(0);
  m.table.freed(at(1));
  m.table.freed(at(kUnmapped));
  EXPECT_EQ(block->died, 0);
}

TEST(AllocationTable, AShortLivedBlockIsNeverIndexed) {
  Machine m;
  const Tick before = m.table.now();
  m.table.allocated(units(0));
  m.table.freed(at(0));
  EXPECT_FALSE(isAllocated(m.table, at(0)));
  EXPECT_EQ(m.table.now(), before);
}

TEST(AllocationTable, MoreBlocksThanRecentAllocationsHolds) {
  Machine m;
  for (size_t i = 0; i < kSegmentUnits; ++i) {
    m.table.allocated(units(i));
  }
  for (size_t i = 0; i < kSegmentUnits; i += 3) {
    m.table.freed(at(i));
  }
  for (size_t i = 0; i < kSegmentUnits; ++i) {
    EXPECT_EQ(isAllocated(m.table, at(i)), (i % 3 != 0));
  }
}

TEST(AllocationTable, EventsWinOverASnapshot) {
  AllocationTable table;
  table.beginSnapshot();
  table.freed(at(1));
  table.freed(at(2));
  table.allocated(units(2, 3));
  table.allocated(units(6));
  table.allocated(units(7));
  table.freed(at(7));
  table.unmapped(at(20), 10 * kUnit);
  table.finishSnapshot(
      {{{units(0, 10), kPoolA}, {units(20, 10), kDefaultPool}},
       {units(0), units(1), units(2), units(7)}});
  EXPECT_TRUE(isAllocated(table, at(0)));
  EXPECT_FALSE(isAllocated(table, at(1)));
  EXPECT_EQ(table.locate(at(2))->size, 3 * kUnit);
  EXPECT_TRUE(isAllocated(table, at(6)));
  EXPECT_FALSE(isAllocated(table, at(7)));
  EXPECT_EQ(table.segmentAt(at(20)), nullptr);
}

TEST(AllocationTable, ABlockBornDuringASnapshotLearnsItsPool) {
  AllocationTable table;
  table.beginSnapshot();
  table.allocated(units(0));
  table.locate(at(0));
  table.finishSnapshot({{{units(0, 10), kPoolA}}, {units(0)}});
  EXPECT_EQ(table.locate(at(0))->pool, kPoolA);
  table.freed(at(0));
  EXPECT_FALSE(isAllocated(table, at(0)));
}

TEST(AllocationTable, ASegmentCanLoseItsMiddle) {
  Machine m;
  m.table.unmapped(at(kInA + 10), 10 * kUnit);
  EXPECT_EQ(m.table.segmentAt(at(kInA))->end(), at(kInA + 10));
  EXPECT_EQ(m.table.segmentAt(at(kInA + 10)), nullptr);
  EXPECT_EQ(m.table.segmentAt(at(kInA + 20) - 1), nullptr);
  const BlockPtr tail = m.table.segmentAt(at(kInA + 20));
  EXPECT_EQ(tail->end(), at(kInB));
  EXPECT_EQ(tail->pool, kPoolA);
}

TEST(AllocationTable, AMappingIsSharedUntilItIsUnmapped) {
  Machine m;
  EXPECT_EQ(m.table.mappingOf(units(kUnmapped)), nullptr);
  const BlockPtr first = m.table.mappingOf(units(kInA, 2));
  EXPECT_EQ(m.table.mappingOf(units(kInA, 2)), first);
  m.table.unmapped(at(kInA), kSegmentUnits * kUnit);
  m.table.mapped(units(kInA, kSegmentUnits), kPoolB);
  const BlockPtr second = m.table.mappingOf(units(kInA, 2));
  EXPECT_NE(first->died, 0);
  EXPECT_EQ(first->pool, kPoolA);
  EXPECT_EQ(second->died, 0);
  EXPECT_EQ(second->pool, kPoolB);
}

TEST(AllocationTable, OneUnmapCanSpanSegments) {
  Machine m;
  m.table.unmapped(at(1), (kInB + 1) * kUnit);
  EXPECT_EQ(m.table.segmentAt(at(0))->size, kUnit);
  EXPECT_EQ(m.table.segmentAt(at(kInA)), nullptr);
  EXPECT_EQ(m.table.segmentAt(at(kInB + 2))->address, at(kInB + 2));
}

TEST(AllocationTable, AFreedBlockStaysFindableUntilItsCaptureCloses) {
  Machine m;
  const auto since = [&](Tick opened) {
    return m.table.during(opened, at(0), opened, m.table.now()).first;
  };
  const BlockPtr block = m.allocate(0);
  const Tick first = m.table.openCapture({});
  m.table.freed(at(0));
  const Tick second = m.table.openCapture({});
  EXPECT_FALSE(isAllocated(m.table, at(0)));
  EXPECT_EQ(since(second), nullptr);
  m.table.closeCapture(second);
  EXPECT_EQ(since(first), block);
  m.table.closeCapture(first);
  EXPECT_EQ(block.use_count(), 1);
}

TEST(AllocationTable, OfManyFreesAtOneAddressTheLastIsFound) {
  Machine m;
  const Tick opened = m.table.openCapture({});
  BlockPtr last;
  for (int i = 0; i < 10'000; ++i) {
    last = m.allocate(0);
    m.table.freed(at(0));
  }
  EXPECT_EQ(m.table.during(opened, at(0), opened, m.table.now()).first, last);
  m.table.closeCapture(opened);
}

TEST(AllocationTable, IgnoredTemporariesAreFoundHoweverManyThereAre) {
  Machine m;
  const Tick opened = m.table.openCapture(kPoolA);
  const Tick before = m.table.now();
  for (size_t i = 0; i < kSegmentUnits; ++i) {
    m.table.allocated(units(kInA + i), kPoolA);
  }
  for (size_t i = 0; i < kSegmentUnits; i += 3) {
    m.table.freed(at(kInA + i));
  }
  EXPECT_EQ(m.table.now(), before);
  for (size_t i = 0; i < kSegmentUnits; ++i) {
    EXPECT_EQ(isAllocated(m.table, at(kInA + i)), (i % 3 != 0));
  }
  m.table.closeCapture(opened);
}

TEST(AllocationTable, TheAllocatorsBlockOutranksAnImportInsideIt) {
  Machine m;
  m.table.allocated(units(0, 4));
  const BlockPtr view =
      m.table.addForeign(units(1), MemoryKind::Imported, kDefaultPool);
  EXPECT_EQ(m.table.locate(at(1))->memory, MemoryKind::Cached);
  m.table.foreignFreed(view);
  EXPECT_TRUE(isAllocated(m.table, at(1)));
}

} // namespace
} // namespace c10::cuda::liveness::test
