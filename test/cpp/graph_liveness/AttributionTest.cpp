#include "Fixtures.h"

#include <c10/util/bit_cast.h>

namespace c10::cuda::liveness::test {
namespace {

// Host memory lies outside the Machine's segments.
std::vector<Access> accessesOf(
    const Capture& capture,
    ArrayRef<Allocation> workspaces = {}) {
  std::vector<Access> accesses;
  attribute(*capture.record, workspaces, [&](Access access) {
    return accesses.emplace_back(std::move(access)).address >= at(kUnmapped);
  });
  return accesses;
}

Addresses addressesOf(const std::vector<Access>& accesses) {
  Addresses addresses;
  for (const Access& access : accesses) {
    addresses.push_back(access.address);
  }
  return addresses;
}

// One call of an op, which can be asked about any kernel.
struct Call {
  std::vector<Access> accesses(
      const Kernel& kernel,
      ArrayRef<Allocation> workspaces = {}) const {
    AllocationTable table;
    Capture capture(table);
    capture.launch(kernel, capture.beginOp(name, tensors, kind));
    return accessesOf(capture, workspaces);
  }
  Addresses uses(const Kernel& kernel) const {
    return addressesOf(accesses(kernel));
  }

  OpKind kind = OpKind::Aten;
  std::vector<Tensor> tensors;
  std::string_view name = "op";
};

TEST(Attribution, StalePointersInAtensStructsDoNotCount) {
  const Kernel kernel{
      "k", {{at(0) + 8, Evidence::Field}, {at(5), Evidence::Field}}};
  const Call aten{OpKind::Aten, {tensorAt(0)}};
  EXPECT_EQ(aten.uses(kernel), Addresses{at(0)});
  const Call custom{OpKind::OtherOperator, {tensorAt(0)}};
  EXPECT_EQ(custom.uses(kernel), (Addresses{at(0), at(5)}));
}

TEST(Attribution, AnEndPointerIsNoUseOfTheNeighbour) {
  const Call call{OpKind::Aten, {tensorAt(0)}};
  EXPECT_EQ(call.uses({"k", {{at(1)}, {at(5)}}}), Addresses{at(5)});
  EXPECT_EQ(call.uses({"", {{at(1), Evidence::CopySource}}}), Addresses{at(1)});
}

TEST(Attribution, ALowWordMayBeNumbersWhereverAStructCanBe) {
  const auto inDoubt = [](OpKind kind, const Kernel& kernel) {
    return Call{kind}.accesses(kernel).at(0).may_be_numbers;
  };
  // ATen's description of a float operand: dtype 6, 4 bytes.
  constexpr Address kLow = 0x4'0000'0006;
  using enum OpKind;
  EXPECT_TRUE(inDoubt(Aten, {"vendor", {{kLow}}, false}));
  EXPECT_TRUE(inDoubt(NoOperator, {"aten", {{kLow}}}));
  EXPECT_TRUE(inDoubt(OtherOperator, {"k", {{kLow, Evidence::Field}}, false}));
  EXPECT_FALSE(
      inDoubt(OtherOperator, {"k", {{at(0), Evidence::Field}}, false}));
  EXPECT_FALSE(inDoubt(NoOperator, {"triton", {{kLow}}, false}));
  EXPECT_FALSE(inDoubt(Aten, {"", {{kLow, Evidence::CopySource}}}));
}

TEST(Attribution, PairsOfNumbersAreToldFromLowPointers) {
  // Beside a 4: a size, a negative one, a magic divisor, 0.125f, a stride.
  for (const Address low :
       {0x80U, 0xFFFFFF00U, 0xAAAAAAABU, 0x3E000000U, 3U << 23U}) {
    EXPECT_TRUE(mayBeTwoNumbers(Address{4} << 32U | low));
  }
  for (const float scale : {0.75F, -1.5F, 10.F, 255.F, 1e4F, 1e6F}) {
    EXPECT_TRUE(mayBeTwoNumbers(Address{4} << 32U | bit_cast<uint32_t>(scale)));
  }
  EXPECT_FALSE(mayBeTwoNumbers(0x3'0200'0400));
  EXPECT_FALSE(mayBeTwoNumbers(0x3'3B7F'FC00));
  EXPECT_FALSE(mayBeTwoNumbers(0x3'4B80'0400));
  EXPECT_FALSE(mayBeTwoNumbers(0xA'F120'0000));
  EXPECT_FALSE(mayBeTwoNumbers(0x7F00'0000'0006));
  const Call call{OpKind::NoOperator};
  const Address zero_and_four = Address{4} << 32U;
  EXPECT_TRUE(
      call.uses({"k", {{zero_and_four, Evidence::Field}}, false}).empty());
  EXPECT_EQ(call.uses({"k", {{zero_and_four}}, false}).size(), 1);
}

TEST(Attribution, ViewsOfOneStorageAreToldApart) {
  const Allocation storage = units(0, 8);
  const Call call{OpKind::Aten, {{at(4), storage}, {at(1), storage}}};
  EXPECT_EQ(
      call.uses({"k", {{at(0)}, {at(3)}, {at(4)}, {at(7)}}}),
      (Addresses{at(1), at(1), at(4), at(4)}));
}

TEST(Attribution, AnOutputThatIsAlsoAnInputIsRead) {
  AllocationTable table;
  Capture capture(table);
  const Index op = capture.beginOp("op", {tensorAt(0), tensorAt(0)});
  AliasInfo written;
  written.setIsWrite(true);
  const Argument out(
      "out",
      nullptr,
      {},
      {},
      /*kwarg_only=*/true,
      written);
  capture.types.back().schema =
      FunctionSchema("op", "", {Argument("self"), out}, {});
  capture.launch({"k", {{at(0)}}}, op);
  const Record& record = *capture.record;
  EXPECT_TRUE(isOverwritten(record.ops[op], record.operands[1]));
  EXPECT_EQ(accessesOf(capture).at(0).operand, 0);
}

TEST(Attribution, OnlyALibrarysKernelUsesAWorkspace) {
  Kernel kernel{"k", {{at(9), Evidence::Field}}};
  EXPECT_TRUE(Call().accesses(kernel, units(8, 4)).empty());
  kernel.is_transparent = false;
  const std::vector<Access> accesses = Call().accesses(kernel, units(8, 4));
  ASSERT_EQ(accesses.size(), 1);
  EXPECT_EQ(accesses[0].evidence, Evidence::Workspace);
}

TEST(Attribution, AnOpaqueKernelMayReachEveryArgumentThatItReads) {
  Tensor host = tensorAt(3);
  host.device = DeviceType::CPU;
  AllocationTable table;
  const auto uses = [&](const Kernel& kernel, double beta) {
    Capture capture(table);
    const Index op = capture.beginOp(
        "aten::addmm", {tensorAt(2), tensorAt(0), tensorAt(1), host});
    capture.types.back().schema = FunctionSchema(
        "aten::addmm", "", {{"self"}, {"a"}, {"b"}, {"c"}, {"beta"}}, {});
    capture.record->values = {{beta, /*argument=*/4}};
    capture.record->ops[op].values = {0, 1};
    capture.launch(kernel, op);
    return addressesOf(accessesOf(capture));
  };
  EXPECT_EQ(uses({"k", {{at(1)}}}, 0), Addresses{at(1)});
  EXPECT_EQ(uses({"k", {{at(1)}}, false}, 0), (Addresses{at(1), at(0)}));
  EXPECT_EQ(uses({"k", {}, false}, 1), (Addresses{at(2), at(0), at(1)}));
  const Call range{OpKind::NoOperator, {tensorAt(0)}};
  EXPECT_TRUE(range.uses({"k", {}, false}).empty());
}

TEST(Attribution, AKernelAfterAnUploadMayReadATableOfPointers) {
  for (const Address source : {at(5), at(kUnmapped)}) {
    AllocationTable table;
    Capture capture(table);
    const Index op = capture.beginOp("op", {tensorAt(0)});
    const Index copy = capture.beginOp("aten::copy_", {});
    capture.record->ops[copy].parent = op;
    capture.launch({"", {{source, Evidence::CopySource}}}, copy);
    capture.launch({""}, op);
    Addresses expected{source};
    EXPECT_EQ(addressesOf(accessesOf(capture)), expected);
    capture.launch({"k"}, op);
    if (source == at(kUnmapped)) {
      expected.push_back(at(0));
    }
    EXPECT_EQ(addressesOf(accessesOf(capture)), expected);
  }
}

TEST(Attribution, AHostScalarIsPassedByValue) {
  Call call{OpKind::Aten, {tensorAt(0)}};
  Tensor& pinned = call.tensors[0];
  pinned.device = DeviceType::CPU;
  pinned.memory = MemoryKind::Pinned;
  const Kernel kernel{"k", {{at(0), Evidence::Field}}};
  EXPECT_TRUE(call.uses(kernel).empty());
  pinned.shape = {4};
  EXPECT_EQ(call.uses(kernel), Addresses{at(0)});
}

} // namespace
} // namespace c10::cuda::liveness::test
