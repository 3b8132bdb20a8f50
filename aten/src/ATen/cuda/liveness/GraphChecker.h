#pragma once

// Note [CUDA graph input liveness]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A graph stores raw addresses. If the memory behind one is freed, replay uses
// whatever lives there next, and nothing faults, because the caching allocator
// keeps it mapped. The checker tracks allocations, not tensors, and keeps none
// alive. It does not change the graph and uses no device memory.
//
// 1. The AllocationTable knows who holds each address. The caching allocator's
//    trace feeds it, and for all other memory the storage's deleter does.
// 2. During a capture, a Log notes each op's tensors and the last nodes of its
//    stream. When the capture ends, all nodes are read from the driver into a
//    Record, so kernels that were launched outside any op are seen too.
// 3. The blocks that their parameters point at go on the graph's WatchList,
//    except for those in a pool that the graph holds.
// 4. A free raises the flag of each list that holds its block. A replay reads
//    that flag, and if it is raised, gives the findings to the graph's Handler.
//
// What the checker cannot see becomes a gap in the graph's Coverage, and so
// does an error of its own. Neither breaks the program. Further kinds of
// finding are Checks, which their layers register.
//
// The free hooks run under the allocator's lock. See LeafMutex for what that
// rules out.

#ifndef USE_ROCM

#include <ATen/cuda/liveness/Check.h>
#include <c10/cuda/liveness/Mode.h>

namespace c10::cuda::liveness {

// What the program has asked for one capture.
struct Request {
  bool is_asked = false;
  std::set<std::string, std::less<>> words;
  // Null for the one that serves C++.
  std::shared_ptr<Handler> handler;
  // A layer makes this capture for its own use. It is recorded in detail in
  // any mode, and has no number and no warnings.
  bool is_private = false;

  // Its scope is Off or All.
  TORCH_CUDA_CPP_API Mode mode() const;
};

// For the thread's next capture. Python's keyword arrives here.
TORCH_CUDA_CPP_API Request& threadRequest();

// Checks one capture of a CUDAGraph, and its replays. Thread safe. Call it
// without the GIL, since it can wait for a thread that needs the GIL.
class TORCH_CUDA_CPP_API GraphChecker {
 public:
  // Null if the capture is not to be checked. It throws for a wrong setting,
  // and for a request that it cannot meet, so call it before the stream
  // captures.
  static std::shared_ptr<GraphChecker> create(bool requested);

  GraphChecker(Mode mode, Request request);
  C10_DISABLE_COPY_AND_ASSIGN(GraphChecker);
  ~GraphChecker();

  // The current stream has begun to capture.
  void captureBegan(PoolId pool, uint64_t capture_id);
  // The capture has succeeded, and the graph keeps `other_pools` alive too. A
  // host that no longer has the graph passes null, after readNodes().
  void captureEnded(CUgraph graph, ArrayRef<PoolId> other_pools = {});
  void readNodes();
  // The calling thread may just have launched outside any op.
  void noteLaunches();
  bool isCaptured() const {
    return captured_;
  }
  // The capture was invalidated, or ended with no graph. If so, it is let go.
  bool hasFailed();

  // Throws if the graph must not be launched.
  void beforeReplay() {
    if (mustDecide()) {
      decideOnReplay();
    }
  }
  // `launch` launches the graph's `executable`. See Check::runsReplays().
  template <typename Graph>
  void replay(
      Graph& graph,
      CUgraphExec& executable,
      function_ref<void()> launch) {
    if (!hasRunner()) {
      return launch();
    }
    if (executable == nullptr) {
      instantiate(graph, 0);
    }
    runner_->runReplay(executable, launch);
  }
  bool hasRunner() const {
    return captured_ && runner_ != nullptr;
  }
  // The graph was launched on its device's current stream.
  void afterReplay();
  // While it is false, those do nothing.
  bool needsAttention() const {
    return mustDecide() || !was_replayed_;
  }

  // Throws for any finding, even one that replays have been let past, and for a
  // graph that could not be checked.
  void checkNow();
  // Throws if the program asked for this graph to be checked, and it is not.
  void throwIfRequestFailed();
  [[noreturn]] void throwUnchecked();
  // The graph could not be checked. Its gaps say why.
  bool isBlind() const {
    return blind_;
  }

  uint64_t number() const {
    return number_;
  }
  GraphInfo info();
  // A gap that is noted here is warned of at the next call of warnOfGaps().
  Coverage& coverage() {
    return *coverage_;
  }
  void warnOfGaps();
  Handler& handler() {
    return *handler_;
  }

  // Empty until it is captured.
  std::vector<Input> listInputs() {
    return captured_ ? inputs_.watched.inputs() : std::vector<Input>();
  }
  // Call these three only once it is captured.
  Inputs& inputs() {
    return inputs_;
  }
  const Record& record() const {
    return *record_;
  }
  // Null if the graph has no such check.
  Check* find(std::string_view kind) const;

 private:
  struct Part {
    CheckType type;
    std::shared_ptr<OpObserver> observer;
    std::unique_ptr<Check> check;
  };

  // Only releases with keep_graph=True leave that to the first replay.
  template <typename Graph>
  static auto instantiate(Graph& graph, int) -> decltype(graph.instantiate()) {
    graph.instantiate();
  }
  template <typename Graph>
  static void instantiate(Graph& /*graph*/, long /*fallback*/) {}

  bool mustDecide() const {
    return always_asks_ || inputs_.watched.hasNewDeaths() || has_dismissals_;
  }
  void makeChecks(Capture& capture, ArrayRef<PoolId> pools);
  template <typename Visit>
  bool forEachCheck(const Visit& visit);
  bool collect(bool for_replay, std::vector<Finding>& findings);
  void decideOnReplay();
  void noteRegrowth();
  void dismiss(ArrayRef<Finding> findings, size_t rules);

  const Mode mode_;
  // The program asked for the check, and wants an error rather than a warning.
  const bool required_;
  const uint64_t number_;
  const std::shared_ptr<Handler> handler_;
  const std::shared_ptr<Coverage> coverage_ = std::make_shared<Coverage>();
  const std::shared_ptr<Record> record_ = std::make_shared<Record>();
  uint64_t losses_before_ = 0;
  std::atomic<bool> blind_{false};
  std::atomic<bool> captured_{false};
  std::atomic<bool> always_asks_{false};
  std::atomic<bool> has_dismissals_{false};
  std::atomic<bool> was_replayed_{false};

  // Guards all below while it can change, and is held while checks run. It is
  // never held while the handler reports or warns.
  std::mutex mutex_;
  std::shared_ptr<Capture> capture_;
  bool failed_ = false;
  DeviceIndex device_ = -1;
  std::vector<Allocation> workspaces_;
  std::vector<BlockPtr> graph_allocations_;
  Inputs inputs_;
  std::vector<Part> parts_;
  Check* runner_ = nullptr;
  // The kind and the input of each finding that the handler has let pass, and
  // the version of the rules under which it did.
  std::set<std::pair<std::string_view, uint64_t>> dismissed_;
  std::atomic<size_t> rules_{0};
};

} // namespace c10::cuda::liveness

#else // The checker reads graphs through the CUDA driver, so ROCm has none.

#include <c10/cuda/CUDAGraphInputs.h>

namespace c10::cuda::liveness {
class GraphChecker {
 public:
  // clang-format off
  static std::nullptr_t create(bool) { return nullptr; }
  template <typename... Unused> void captureBegan(const Unused&...) {}
  template <typename... Unused> void captureEnded(const Unused&...) {}
  void beforeReplay() {}
  template <typename Graph, typename Executable, typename Launch>
  void replay(Graph&, Executable&, const Launch& launch) { launch(); }
  void afterReplay() {}
  void checkNow() {}
  bool hasFailed() { return true; }
  std::vector<Input> listInputs() { return {}; }
  GraphInfo info() { return {}; }
  // clang-format on
};
} // namespace c10::cuda::liveness

#endif
