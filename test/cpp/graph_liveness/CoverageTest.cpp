#include <c10/cuda/liveness/Coverage.h>

#include <gtest/gtest.h>

namespace c10::cuda::liveness::test {
namespace {

using Texts = std::vector<std::string>;

Texts subjects(const std::vector<CoverageGap>& gaps) {
  Texts texts;
  for (const CoverageGap& gap : gaps) {
    texts.push_back(gap.what);
  }
  return texts;
}

TEST(Coverage, AnErrorBecomesAGap) {
  Coverage coverage;
  EXPECT_TRUE(coverage.attempt("an op", [] {}));
  EXPECT_FALSE(
      coverage.attempt("an op", [] { throw std::runtime_error("it failed"); }));
  EXPECT_EQ(subjects(coverage.gaps()), Texts{"an op: it failed"});
  EXPECT_TRUE(coverage.hasErrors());
  EXPECT_FALSE(coverage.isOutOfMemory());
}

TEST(Coverage, RunningOutOfMemoryIsOneGap) {
  const Texts expected{"some of its work, since host memory ran out"};
  Coverage coverage;
  for (const char* subject : {"an op", "a replay"}) {
    EXPECT_FALSE(coverage.attempt(subject, [] { throw std::bad_alloc(); }));
  }
  EXPECT_TRUE(coverage.isOutOfMemory());
  EXPECT_TRUE(coverage.hasErrors());
  EXPECT_EQ(subjects(coverage.takeNewGaps()), expected);
  EXPECT_TRUE(coverage.takeNewGaps().empty());
  EXPECT_EQ(subjects(coverage.gaps()), expected);
}

TEST(Coverage, AGapThatRanOutOfMemoryCanBeNotedAgain) {
  struct HugeStack : PythonStack {
    std::vector<Frame> frames() const override {
      throw std::bad_alloc();
    }
  };
  Coverage coverage;
  Trace place{std::make_shared<HugeStack>()};
  const auto note = [&] { noteGap("host-node", "a function", place); };
  EXPECT_FALSE(coverage.attempt("", note));
  EXPECT_TRUE(coverage.isOutOfMemory());
  place = {};
  EXPECT_TRUE(coverage.attempt("", note));
  EXPECT_EQ(coverage.gaps().at(0).what, "a function");
}

TEST(Coverage, EachGapIsKeptAndIsNewOnce) {
  Coverage coverage;
  for (const bool is_first : {true, false}) {
    coverage.attempt("", [] { noteGap("host-node", "a function", Trace{}); });
    EXPECT_EQ(coverage.takeNewGaps().size(), is_first ? 1 : 0);
    EXPECT_EQ(subjects(coverage.gaps()), Texts{"a function"});
  }
}

TEST(Coverage, AGapBelongsToTheInnermostAttempt) {
  Coverage outer;
  Coverage inner;
  outer.attempt("", [&] {
    inner.attempt("", [] { noteGap("host-node", "inner"); });
    noteGap("host-node", "outer");
  });
  noteGap("host-node", "neither");
  EXPECT_EQ(subjects(inner.gaps()), Texts{"inner"});
  EXPECT_EQ(subjects(outer.gaps()), Texts{"outer"});
}

} // namespace
} // namespace c10::cuda::liveness::test
