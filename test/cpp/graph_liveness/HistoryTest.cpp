#include "Machine.h"

#include <random>

namespace c10::cuda::liveness::test {
namespace {

using Answer = std::pair<BlockPtr, bool>;

BlockPtr live(History& history, const Allocation& range, Tick born, Tick died) {
  auto block =
      std::make_shared<Block>(range, MemoryKind::Cached, kDefaultPool, born);
  block->died = died;
  history.add(block);
  return block;
}

TEST(History, ALifeIncludesItsBirthAndNotItsDeath) {
  History history;
  const BlockPtr block = live(history, units(1, 2), 10, 20);
  EXPECT_EQ(history.during(at(1), 0, 9), Answer());
  EXPECT_EQ(history.during(at(1), 0, 10), Answer(block, false));
  EXPECT_EQ(history.during(at(3) - 1, 19, 30), Answer(block, false));
  EXPECT_EQ(history.during(at(1), 20, 30), Answer());
  EXPECT_EQ(history.during(at(3), 0, 30), Answer());
}

TEST(History, AnAddressCanBeReusedByABlockThatStartsElsewhere) {
  History history;
  const BlockPtr small = live(history, units(5), 10, 20);
  const BlockPtr large = live(history, units(0, 8), 30, 0);
  EXPECT_EQ(history.during(at(5), 15, 29), Answer(small, false));
  EXPECT_EQ(history.during(at(5), 15, 30), Answer(large, true));
  EXPECT_EQ(history.during(at(5), 20, 99), Answer(large, false));
}

TEST(History, AgreesWithASearchOfEveryBlock) {
  constexpr size_t kUnits = 24;
  constexpr Tick kEnd = 600;
  std::mt19937_64 random(3);
  std::array<size_t, 3> answers{};
  for (int round = 0; round < 20; ++round) {
    History history;
    std::vector<BlockPtr> blocks;
    BlockIndex alive;
    for (Tick now = 1; now < kEnd; ++now) {
      const Allocation range = units(random() % kUnits, 1 + random() % 6);
      const auto in_the_way = alive.takeOverlapping(range.address, range.end());
      for (const BlockPtr& block : in_the_way) {
        block->died = now;
      }
      if (in_the_way.empty()) {
        alive.insert(blocks.emplace_back(live(history, range, now, 0)));
      }
    }
    for (int question = 0; question < 500; ++question) {
      const Address address = at(0) + random() % (kUnits * kUnit);
      const Tick after = random() % kEnd;
      const Tick by = after + random() % 30;
      Answer expected;
      for (const BlockPtr& block : blocks) {
        if (block->contains(address) && block->born <= by &&
            (block->died == 0 || block->died > after)) {
          expected = {block, expected.first != nullptr};
        }
      }
      ASSERT_EQ(history.during(address, after, by), expected);
      ++answers.at(expected.second ? 2 : expected.first ? 1 : 0);
    }
  }
  EXPECT_GT(std::ranges::min(answers), 500);
}

} // namespace
} // namespace c10::cuda::liveness::test
