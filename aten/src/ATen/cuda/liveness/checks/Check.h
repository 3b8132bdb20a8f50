#pragma once

#include <ATen/cuda/liveness/capture/CaptureRecord.h>
#include <ATen/cuda/liveness/capture/OwnerSearch.h>
#include <c10/cuda/liveness/Coverage.h>

namespace c10::cuda::liveness {

// What is known of a graph when its capture ends. Only `watched` outlives that.
struct CapturedGraph {
  // The graph's inputs, and the flag that their deaths raise.
  WatchList& watched;
  // These two are empty unless the graph is strict.
  std::vector<Input> inputs;
  const CaptureRecord& record;
  // The blocks that any private pool gave out during the capture.
  const std::vector<BlockPtr>& pool_births;
  const Unowned& unowned;
  LiveTensors& tensors;
  Handler& handler;
  // The pools that the graph holds. It allocates from the first.
  ArrayRef<PoolId> pools;
  DeviceIndex device;
  CUcontext context;
  // For a check's work on other threads. Its methods can just call noteGap().
  std::shared_ptr<Coverage> coverage;

  // The addresses at which it uses its live inputs, in order.
  std::vector<Address> usedAddresses() const {
    std::vector<Address> used;
    for (const Input& input : inputs) {
      for (size_t i = 0; input.alive && i < input.uses.size(); ++i) {
        used.push_back(input.uses[i].address);
      }
    }
    std::sort(used.begin(), used.end());
    return used;
  }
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
  virtual void collect(Question question, std::vector<Finding>& findings) = 0;
  // Replays now pass the findings about these inputs and no others, so the
  // check need not spend time on them.
  virtual void setDismissed(const std::set<uint64_t>& /*ids*/) {}
  // For a strict graph only.
  virtual void onLaunched(CUstream /*stream*/) {}
  // Appends what has gone wrong already, when the graph is destroyed.
  virtual void collectPastDamage(std::vector<Finding>& /*findings*/) {}
};

struct CheckType {
  // That of its Diagnoses.
  std::string_view kind;
  // What the report calls a finding's `event`.
  std::string_view event;
  // Other graphs ask their checks only once an input has died.
  bool strict_only;
  // Null for a kind that no replay looks for.
  std::unique_ptr<Check> (*make)(const CapturedGraph& graph);
};

// A finding about a value, and not about memory. `problem` completes `name`.
inline Finding findingAbout(
    const Diagnosis& diagnosis,
    uint64_t id,
    std::string name,
    std::string problem,
    Use use) {
  Input input;
  input.id = id;
  input.memory = MemoryKind::None;
  input.uses.push_back(std::move(use));
  return {
      &diagnosis,
      std::move(input),
      {},
      {},
      std::move(name),
      std::move(problem)};
}

template <typename Type>
std::unique_ptr<Check> makeCheck(const CapturedGraph& graph) {
  return std::make_unique<Type>(graph);
}

// In the order of their findings. The bindings append those that need Python.
TORCH_CUDA_CPP_API std::vector<const CheckType*>& checkTypes();

} // namespace c10::cuda::liveness
