#include "Test.h"

#include <c10/cuda/liveness/BlindSpots.h>
#include <c10/util/Exception.h>

namespace c10::cuda::liveness::test {
namespace {

struct Warnings : WarningHandler {
  void process(const Warning& warning) override {
    messages.push_back(warning.msg());
  }

  std::vector<std::string> messages;
};

TEST(BlindSpots, EachIsToldOnceAndOnlyWhenAsked) {
  Warnings warnings;
  const WarningUtils::WarningHandlerGuard guard(&warnings);
  for (size_t round = 0; round < 2; ++round) {
    noteBlindSpot("host nodes");
    noteBlindSpot("host nodes");
    noteOutOfHostMemory();
    REQUIRE(warnings.messages.size() == 2 * round);
    REQUIRE(hasUnreportedBlindSpots() == (round == 0));
    warnOfBlindSpots();
    REQUIRE(!hasUnreportedBlindSpots());
    REQUIRE(warnings.messages.size() == 2);
  }
  REQUIRE(
      warnings.messages[0] ==
      "The CUDA graph liveness check cannot see host nodes.");
}

} // namespace
} // namespace c10::cuda::liveness::test
