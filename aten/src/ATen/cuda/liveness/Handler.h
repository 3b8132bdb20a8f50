#pragma once

#include <c10/cuda/CUDAGraphInputs.h>

namespace c10::cuda::liveness {

struct OpObserver;

enum class Action : uint8_t {
  Raise,
  Warn,
  // The graph is being destroyed, so nothing may be thrown.
  WarnAtRelease,
};

// A graph's link to the program. This one serves C++, and the bindings have one
// for Python.
class TORCH_CUDA_CPP_API Handler {
 public:
  virtual ~Handler() = default;

  // If it returns, the replay goes on. If it returns true, later replays skip
  // these findings for as long as rulesVersion() stays the same.
  virtual bool report(
      std::vector<Finding> findings,
      const GraphInfo& graph,
      Action action);
  // Changes whenever report() may judge a finding differently.
  virtual size_t rulesVersion() {
    return 0;
  }
  virtual void onFirstReplay() {}
  // Hears of each of the graph's gaps once, and warns of each cause and place
  // once in the process.
  virtual void warn(const CoverageGap& gap);

  // These hear of the capture's ops. Add them before it begins.
  std::vector<std::shared_ptr<OpObserver>> observers;
};

} // namespace c10::cuda::liveness
