#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/cuda/CUDAGraphInputs.h>

#include <optional>

namespace c10::cuda::liveness {

enum class Action : uint8_t {
  Raise,
  Warn,
  // The graph is being destroyed, so nothing may be thrown.
  WarnAtRelease,
};

// A graph's link to the program. This one serves C++. Python's adds names,
// suppressions and the report file.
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
  // Hears of each of the graph's gaps once, and warns of each cause and place
  // once in the process.
  virtual void warn(const CoverageGap& gap);

  // The calling thread has just made the capture's first use of an input.
  virtual void onNewInput() {}
  // The calling thread starts an op of a strict capture, and has just taken
  // that trace. See trainingFlagOf().
  virtual void onOp(const Trace& /*at*/, std::optional<bool> /*training*/) {}
  // Every tensor that the program can be shown to hold, which may be slow, or
  // only some that it has made lately.
  virtual std::vector<at::TensorBase> findTensors(bool /*only_young*/) {
    return {};
  }
};

} // namespace c10::cuda::liveness
