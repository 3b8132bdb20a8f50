#pragma once

#include <ATen/cuda/liveness/stepping/Pieces.h>
#include <ATen/cuda/liveness/stepping/Plan.h>

namespace c10::cuda::liveness {

constexpr std::string_view kCudaFault = "cuda-fault";

// An observer that sees the tensors of kernels outside any op.
struct TORCH_CUDA_CPP_API TensorSpotter : OpObserver {
  virtual decltype(Sights::tensors) takeTensors() = 0;
};

// Runs each replay one step at a time. Thread safe. Call it without the GIL.
class TORCH_CUDA_CPP_API Stepper final : public Check {
 public:
  // Counts the replays. One that a later one has overtaken has run to its end.
  using Replay = uint64_t;

  // Lets a program see the steps. It may run Python.
  struct Driver {
    virtual ~Driver() = default;
    // Runs any number of the steps. Returns whether the rest must wait.
    virtual bool drive(Replay replay) = 0;
    // The names of the graph's inputs, by the addresses that it uses.
    virtual std::map<Address, std::string> names() = 0;
  };

  explicit Stepper(const CapturedGraph& graph);
  C10_DISABLE_COPY_AND_ASSIGN(Stepper);
  ~Stepper() override;

  // Call it before the first replay.
  void setDriver(std::unique_ptr<Driver> driver) {
    driver_ = std::move(driver);
  }
  // A graph that runs in one piece has one step, with no nodes.
  const std::vector<ReplayStep>& steps() const {
    return is_whole_ ? whole_step_ : steps_;
  }
  // Whether all before this step has run, and nothing else.
  bool isAt(Replay replay, Index step);
  // Runs the steps before that one, and waits for the stream. A fault is
  // reported, and thrown in any mode.
  void runUpTo(Replay replay, Index end);
  void finish(Replay replay) {
    runUpTo(replay, kNone);
  }

  bool runsReplays() const override {
    return true;
  }
  void runReplay(CUgraphExec& executable, function_ref<void()> launch) override;

 private:
  void start(CUgraphExec graph);
  void runWhole(const std::string& reason);
  void noteGap(std::string_view cause, std::string what, Index step = kNone);
  [[noreturn]] void report(const Pieces::Fault& fault);

  GraphChecker& checker_;
  const DeviceIndex device_;
  CUcontext context_ = nullptr;
  std::vector<ReplayStep> steps_;
  std::vector<ReplayStep> whole_step_;
  std::atomic<bool> is_whole_{false};
  std::unique_ptr<Driver> driver_;

  // Guards all below. It is held for a whole replay, in which Python runs.
  std::recursive_mutex mutex_;
  std::unique_ptr<Pieces> pieces_;
  CUgraphExec empty_ = nullptr;
  Replay replay_ = 0;
  bool has_lost_order_ = false;
  // The step that comes next. None if no replay is under way.
  Index next_ = kNone;
};

} // namespace c10::cuda::liveness
