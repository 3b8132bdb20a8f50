#include "Fixtures.h"

#include <c10/core/CPUAllocator.h>
#include <c10/cuda/liveness/Coverage.h>
#include <c10/cuda/liveness/DeleterHook.h>

namespace c10::cuda::liveness::test {
namespace {

Storage hostStorage() {
  return {Storage::use_byte_size_t(), kUnit, GetCPUAllocator()};
}

// The log hooks its deleter, and gives it the graph's pool if an op made it.
Tensor pinned(Machine& m, const Storage& storage, PoolId pool = kDefaultPool) {
  const BlockPtr block = watchStorage(
      m.table, *storage.unsafeGetStorageImpl(), MemoryKind::Pinned, pool);
  Tensor tensor{block->address, *block};
  tensor.device = DeviceType::CPU;
  tensor.memory = MemoryKind::Pinned;
  tensor.handle = weak(storage);
  return tensor;
}

std::vector<Access> unknownOf(const Capture& capture) {
  std::vector<Access> unknown;
  for (const Index index : capture.inputs.unknown) {
    unknown.push_back(capture.inputs.accesses.at(index));
  }
  return unknown;
}

TEST(Inputs, TheGraphsOwnPoolIsNoInput) {
  Machine m;
  m.allocate(0);
  m.allocate(kInA);
  m.allocate(kInB);
  Capture capture(m.table);
  m.table.allocated(units(kInA + 1), kPoolA);
  m.table.allocated(units(1));
  for (const size_t unit : {size_t{0}, kInA, kInB, kInA + 1, size_t{1}}) {
    capture.launchWith(at(unit) + 8);
  }
  EXPECT_EQ(inputsOf(capture.finish()), (Addresses{at(0), at(kInB), at(1)}));
}

TEST(Inputs, KeepsOneUseForEachAddressAndOp) {
  Machine m;
  m.allocate(0);
  Capture capture(m.table);
  Tensor tensor = tensorAt(0);
  tensor.dtype = ScalarType::Half;
  tensor.shape = {16, 16};
  for (const char* op : {"aten::add", "aten::mul", "aten::add"}) {
    capture.passTo(op, tensor);
  }
  const std::vector<Use> uses = capture.finish().inputs().at(0).uses;
  ASSERT_EQ(uses.size(), 2);
  EXPECT_EQ(uses[0].op, "aten::add");
  EXPECT_EQ(uses[1].op, "aten::mul");
  EXPECT_EQ(uses[0].dtype, ScalarType::Half);
  EXPECT_EQ(uses[0].shape, (DimVector{16, 16}));
}

TEST(Inputs, AnInputFreedBeforeItsLaunchIsNoticedIsDead) {
  Machine m;
  m.allocate(0);
  Capture capture(m.table);
  m.table.freed(at(0));
  capture.launchWith(at(0));
  WatchList& graph = capture.finish();
  EXPECT_TRUE(graph.hasNewDeaths());
  EXPECT_NE(findingsOf(graph).at(0).event.native, nullptr);
}

TEST(Inputs, AFieldCountsOnlyIfItsBlockOutlivedTheLaunch) {
  Machine m;
  m.allocate(0);
  m.allocate(1);
  Capture capture(m.table);
  m.table.freed(at(0));
  const Tick after = m.table.now();
  m.table.freed(at(1));
  capture.launchWith(at(0), Evidence::Field).after = after;
  capture.launchWith(at(1), Evidence::Field).after = after;
  EXPECT_EQ(inputsOf(capture.finish()), Addresses{at(1)});
}

TEST(Inputs, AnAddressThatIsReusedAroundALaunchIsAGap) {
  for (const bool noticed_in_time : {false, true}) {
    Machine m;
    m.allocate(0);
    Capture capture(m.table);
    Node& node = capture.launchWith(at(0));
    m.table.freed(at(0));
    m.allocate(0);
    node.by = noticed_in_time ? node.by : m.table.now();
    Coverage coverage;
    EXPECT_TRUE(coverage.attempt("", [&] { capture.finish(); }));
    EXPECT_EQ(deadIn(capture.inputs.watched).size(), noticed_in_time ? 1 : 0);
    EXPECT_EQ(coverage.gaps().size(), noticed_in_time ? 0 : 1);
  }
}

TEST(Inputs, WhatMayBeNumbersCountsOnlyAtTheStartOfABlock) {
  constexpr Address kLow = 0x4'0000'0200;
  constexpr Address kUnknown = 0x5'0000'0200;
  AllocationTable table;
  table.allocated({kLow, kUnit});
  table.allocated({kLow + kUnit, kUnit});
  Capture capture(table);
  for (const Address address : {kLow + 8, kLow + kUnit, kUnknown}) {
    capture.launchWith(address, Evidence::Field);
  }
  capture.launchWith(kUnknown);
  EXPECT_EQ(inputsOf(capture.finish()), Addresses{kLow + kUnit});
  EXPECT_TRUE(unknownOf(capture).at(0).may_be_numbers);
  EXPECT_FALSE(unknownOf(capture).at(1).may_be_numbers);
}

TEST(Inputs, ABorrowedTensorWhoseOwnerIsGoneIsDead) {
  Machine m;
  Capture capture(m.table);
  Tensor borrowed = tensorAt(0);
  borrowed.owns_memory = false;
  capture.passTo("aten::add", borrowed);
  EXPECT_EQ(deadIn(capture.finish()), Addresses{at(0)});
}

TEST(Inputs, UnknownAddressesAreKeptUnlessTheyAreALibrarysOwn) {
  Machine m;
  Capture capture(m.table);
  capture.launchWith(at(kUnmapped));
  capture.launchWith(at(kUnmapped));
  capture.launchWith(at(kUnmapped + 1), Evidence::Field);
  capture.launchWith(at(0));
  capture.launch({"k", {{at(kUnmapped + 2)}}}, capture.beginOp("aten::mm", {}));
  capture.launch({"ncclDevKernel", {{at(kUnmapped + 3)}}, false});
  EXPECT_TRUE(inputsOf(capture.finish()).empty());
  EXPECT_EQ(unknownOf(capture).size(), 2);
}

TEST(Inputs, WhatTheGraphAllocatesIsItsOwn) {
  Machine m;
  Capture capture(m.table);
  capture.launchWith(at(kUnmapped + 1));
  capture.launchWith(at(kUnmapped + 2));
  // As GraphChecker does for an allocation node.
  m.table.mapped(units(kUnmapped, 2), kPoolA);
  EXPECT_TRUE(inputsOf(capture.finish()).empty());
  ASSERT_EQ(unknownOf(capture).size(), 1);
  EXPECT_EQ(unknownOf(capture)[0].address, at(kUnmapped + 2));
}

TEST(Inputs, ATemporaryInAnotherPoolNeedsOnlyItsSegment) {
  for (const bool on_captured_stream : {false, true}) {
    Machine m;
    Capture capture(m.table);
    capture.record->streams = {on_captured_stream ? nullptr : &m};
    m.table.allocated(units(kInB + 1), kPoolB);
    capture.launchWith(at(kInB + 1));
    m.table.freed(at(kInB + 1));
    WatchList& graph = capture.finish();
    EXPECT_FALSE(graph.hasNewDeaths());
    m.table.unmapped(at(kInB), kSegmentUnits * kUnit);
    EXPECT_EQ(graph.hasNewDeaths(), on_captured_stream);
  }
}

TEST(Inputs, TemporariesInAnotherPoolNeedOnlyTheirOwnPages) {
  Machine m;
  Capture capture(m.table);
  capture.record->streams = {nullptr};
  for (const size_t unit : {kInB + 8, kInB + 1, kInB + 2, kInB + 1}) {
    m.table.allocated({at(unit), kUnit - 4}, kPoolB);
    m.table.freed(at(unit));
  }
  WatchList& graph = capture.finish();
  EXPECT_EQ(inputsOf(graph), (Addresses{at(kInB + 1), at(kInB + 8)}));
  m.table.unmapped(at(kInB), kUnit);
  m.table.unmapped(at(kInB + 3), 5 * kUnit);
  EXPECT_FALSE(graph.hasNewDeaths());
  m.table.unmapped(at(kInB + 2), kUnit);
  EXPECT_EQ(deadIn(graph), Addresses{at(kInB + 1)});
}

TEST(Inputs, AWorkspaceInAnotherPoolNeedsOnlyItsOwnPages) {
  Machine m;
  m.allocate(kInB + 4, 4);
  Capture capture(m.table);
  capture.launchWith(at(kInB + 4));
  capture.launchWith(at(kInB + 5));
  WatchList& graph = capture.finish(/*workspaces=*/units(kInB + 4, 4));
  m.table.freed(at(kInB + 4));
  m.table.unmapped(at(kInB), 4 * kUnit);
  m.table.unmapped(at(kInB + 8), 4 * kUnit);
  EXPECT_FALSE(graph.hasNewDeaths());
  m.table.unmapped(at(kInB + 7), kUnit);
  EXPECT_EQ(deadIn(graph), Addresses{at(kInB + 4)});
}

TEST(Inputs, PinnedMemoryIsAnInputUnlessTheCaptureMadeIt) {
  Machine m;
  Storage earlier = hostStorage();
  Storage made = hostStorage();
  Capture capture(m.table);
  const Tensor input = pinned(m, earlier);
  capture.passTo("aten::copy_", input);
  capture.passTo("aten::copy_", pinned(m, made, kPoolA));
  WatchList& graph = capture.finish();
  made = {};
  EXPECT_FALSE(graph.hasNewDeaths());
  earlier = {};
  EXPECT_EQ(deadIn(graph), Addresses{input.data});
}

TEST(Inputs, AnEarlierStagingBufferThatWasFilledAndFreedIsDead) {
  Machine m;
  Capture capture(m.table);
  Storage staging = hostStorage();
  const Tensor tensor = pinned(m, staging);
  capture.beginOp("aten::fill_", {tensor});
  capture.passTo("aten::copy_", tensor);
  staging = {};
  EXPECT_EQ(deadIn(capture.finish()), Addresses{tensor.data});
}

TEST(Inputs, AThreadWithNoPythonBorrowsTheCapturesStack) {
  AllocationTable table;
  Capture capture(table);
  Record& record = *capture.record;
  record.began_at.python = std::make_shared<AtLine>(1);
  const Index op = capture.beginOp("aten::mm", {});
  record.ops[op].trace.native = std::make_shared<std::vector<void*>>();
  const Use use = useBy(record, op, kNone);
  EXPECT_EQ(use.trace.python, record.began_at.python);
  EXPECT_FALSE(use.exact_trace);
}

} // namespace
} // namespace c10::cuda::liveness::test
