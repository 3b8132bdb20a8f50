#include <c10/cuda/liveness/BlindSpots.h>

#include <c10/cuda/liveness/Lock.h>
#include <c10/util/Exception.h>

#include <atomic>
#include <set>
#include <vector>

namespace c10::cuda::liveness {
namespace {

struct BlindSpots {
  std::set<std::string> noted;
  std::vector<std::string> unreported;
};

BlindSpots& blindSpots() {
  static auto& instance = *new BlindSpots();
  return instance;
}

std::atomic<bool> ran_out_of_memory{false};

} // namespace

void noteBlindSpot(const std::string& what) {
  StateLock lock;
  if (blindSpots().noted.insert(what).second) {
    blindSpots().unreported.push_back(what);
  }
}

void noteOutOfHostMemory() noexcept {
  ran_out_of_memory = true;
}

bool hasUnreportedBlindSpots() {
  if (ran_out_of_memory) {
    noteBlindSpot("some allocations, because host memory ran out");
  }
  StateLock lock;
  return !blindSpots().unreported.empty();
}

void warnOfBlindSpots() {
  if (!hasUnreportedBlindSpots()) {
    return;
  }
  std::vector<std::string> unreported;
  {
    StateLock lock;
    unreported.swap(blindSpots().unreported);
  }
  for (const std::string& what : unreported) {
    TORCH_WARN("The CUDA graph liveness check cannot see ", what, ".");
  }
}

} // namespace c10::cuda::liveness
