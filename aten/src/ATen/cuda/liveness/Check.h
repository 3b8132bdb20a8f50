#pragma once

#include <ATen/cuda/liveness/Handler.h>
#include <ATen/cuda/liveness/inputs/Unowned.h>
#include <ATen/cuda/liveness/record/Capture.h>

// How a layer adds a kind of finding. See Note [CUDA graph input liveness].
namespace c10::cuda::liveness {

class GraphChecker;

// What is known of a graph when its capture ends. The first three and
// `coverage` last as long as its checks, and the rest only for that moment.
struct CapturedGraph {
  GraphChecker& checker;
  Record& record;
  Inputs& inputs;
  const History& history;
  Unowned& unowned;
  TensorFinder& tensors;
  Handler& handler;
  // The pools that the graph holds. It allocates from the first.
  ArrayRef<PoolId> pools;
  CUDAStream stream;
  // See Request.
  bool is_private;
  // For a check's work on other threads. Its methods can just call noteGap().
  std::shared_ptr<Coverage> coverage;
  // The check's own, if its type made one.
  OpObserver* observer = nullptr;
};

struct Question {
  // The current stream of the graph's device.
  CUstream stream;
  // False for check_inputs().
  bool for_replay;
};

// Watches one graph for one kind of finding. No two of its methods run at once,
// unless it runs Python.
class Check {
 public:
  Check() = default;
  C10_DISABLE_COPY_AND_ASSIGN(Check);
  virtual ~Check() = default;

  // False if this graph gives it nothing to watch. It is then dropped.
  virtual bool isNeeded() const {
    return true;
  }
  // Such a check is asked with no lock held, since the program's code can run
  // inside it and ask again, on this thread or another. What it throws reaches
  // the program, as Ctrl-C must, so it notes its own errors as gaps.
  virtual bool runsPython() const {
    return false;
  }
  // Appends what is wrong now.
  virtual void collect(
      Question /*question*/,
      std::vector<Finding>& /*findings*/) {}
  // Replays now pass the findings about these inputs and no others, so the
  // check need not spend time on them.
  virtual void setDismissed(const std::set<uint64_t>& /*ids*/) {}
  virtual void onLaunched(CUstream /*stream*/) {}
  // A check may do a replay's work itself, as if it ran Python. It must call
  // `launch` once, which advances the generators and launches `executable`.
  virtual bool runsReplays() const {
    return false;
  }
  virtual void runReplay(
      CUgraphExec& /*executable*/,
      function_ref<void()> /*launch*/) {}
  // Appends what has gone wrong already, when the graph is destroyed.
  virtual void collectPastDamage(std::vector<Finding>& /*findings*/) {}
};

struct CheckType {
  // That of its Diagnoses, and what the report calls a finding's `event`.
  std::string_view kind;
  std::string_view event;
  // The word of the mode that turns it on. The record is then detailed, and
  // each replay asks the check. With no word it serves every capture, and
  // replays ask it only once an input has died.
  std::string_view word;
  // Checks are made, and their findings listed, in this order.
  int rank = 0;
  std::unique_ptr<Check> (*make)(const CapturedGraph& graph) = nullptr;
  // May be null. It is called on the thread that begins the capture.
  std::shared_ptr<OpObserver> (*observe)() = nullptr;
  // Its word also turns on the checks of this word that have a later rank.
  std::string_view implies;
};

template <typename Type>
std::unique_ptr<Check> makeCheck(const CapturedGraph& graph) {
  return std::make_unique<Type>(graph);
}

template <typename Type>
std::shared_ptr<OpObserver> makeObserver() {
  return std::make_shared<Type>();
}

// Call it as the layer's library is loaded. Returns true.
TORCH_CUDA_CPP_API bool registerCheck(CheckType type);
TORCH_CUDA_CPP_API const std::vector<CheckType>& checkTypes();

// A finding about a value, and not about memory. `problem` completes `name`.
inline Finding findingAbout(
    const Diagnosis& diagnosis,
    uint64_t id,
    std::string name,
    std::string problem,
    Use use) {
  Finding finding{
      &diagnosis, {id}, {}, {}, std::move(name), std::move(problem)};
  finding.input.memory = MemoryKind::None;
  finding.input.uses.push_back(std::move(use));
  return finding;
}

} // namespace c10::cuda::liveness
