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
// 2. As each op of a capture begins and ends, the Capture asks the driver for
//    the stream's new nodes, so kernels launched outside any op are seen too.
//    The blocks that their parameters point at go on the graph's WatchList,
//    except for those in a pool that the graph holds.
// 3. A free raises the flag of each list that holds its block, and saves raw
//    stacks. A replay reads that flag.
// 4. If it is raised, the graph's Checks give their findings to its Handler.
//
// What the checker cannot see becomes a gap in the graph's Coverage, and so
// does an error of its own. Neither breaks the program.
//
// The free hooks run under the allocator's lock. See LeafMutex for what that
// rules out.

#ifndef USE_ROCM

#include <ATen/core/Generator.h>
#include <ATen/cuda/liveness/Handler.h>
#include <c10/cuda/liveness/Coverage.h>
#include <c10/cuda/liveness/Mode.h>
#include <c10/cuda/liveness/WatchList.h>

#include <set>

struct CUgraph_st;

namespace c10::cuda::liveness {

class Capture;
class Check;
class Transcript;

// Checks one capture of a CUDAGraph, and its replays. Thread safe. Call it
// without the GIL, since it can wait for a thread that needs the GIL.
class TORCH_CUDA_CPP_API GraphChecker {
 public:
  // Null if the capture is not to be checked. It throws for a wrong setting,
  // and for a request that it cannot meet, so call it before the stream
  // captures.
  static std::shared_ptr<GraphChecker> create(bool requested);

  GraphChecker(Mode mode, bool requested, bool is_recapture = false);
  C10_DISABLE_COPY_AND_ASSIGN(GraphChecker);
  ~GraphChecker();

  // The current stream has begun to capture.
  void captureBegan(PoolId pool, uint64_t capture_id);
  // The capture has succeeded, and the graph keeps `other_pools` alive too. A
  // host that no longer has the graph passes null, after a last readNewNodes().
  void captureEnded(CUgraph_st* graph, ArrayRef<PoolId> other_pools = {});
  void readNewNodes();

  // Throws if the graph must not be launched.
  void beforeReplay() {
    if (needsAttention()) {
      decideOnReplay();
    }
  }
  // The graph was launched on its device's current stream.
  void afterReplay();
  // While it is false, those two do nothing.
  bool needsAttention() const {
    return isStrict(mode_) || inputs_->hasNewDeaths() || has_dismissals_ ||
        (required_ && blind_);
  }

  // Throws for any finding, even one that replays have been let past, and for a
  // graph that could not be checked.
  void checkNow();
  // Throws if the program asked for this graph to be checked, and it is not.
  void throwIfRequestFailed();

  // The graph could not be checked. Its gaps say why.
  bool isBlind() const {
    return blind_;
  }
  uint64_t number() const {
    return number_;
  }
  GraphInfo info();
  // Whether the tensor's memory is a live input.
  bool needs(const at::TensorBase& tensor);
  // Whether this capture or a later one allocated it.
  bool madeSinceStart(const at::TensorBase& tensor);
  // Whether this capture allocated it.
  bool made(const at::TensorBase& tensor);
  // What this capture allocated, and the program still holds. It leaves out
  // the memory of cudaMallocAsync, whose frees are not reported.
  std::vector<Allocation> outputs();
  // For a layer that meets something which it cannot see, at the caller's line.
  void addGap(std::string_view cause, std::string what);
  // How often the capture launched that ATen op. 0 if that is not known.
  size_t countLaunches(std::string_view op) const;

  bool isCaptured() const {
    return captured_;
  }
  // The capture was invalidated, or ended with no graph. If so, it is let go.
  bool hasFailed();
  void setHandler(std::shared_ptr<Handler> handler);
  std::vector<Input> inputs() {
    return inputs_->inputs();
  }
  std::vector<Address> addressesBornAfter(Tick time) {
    return inputs_->addressesBornAfter(time);
  }

  // While it is given a graph, the thread's next capture is one of that graph's
  // step, made only to be compared with it.
  static void expectRecaptureOf(const GraphChecker* graph);
  // Those that the graph's ops were passed, which a recapture must register.
  std::vector<at::Generator> generators() const;
  // For a recapture: the thread may just have launched outside any op.
  void noteLaunches();
  // Throws if the recapture, which has ended and still lives, is another graph.
  void compareWith(GraphChecker& recapture);

 private:
  void makeChecks(
      Capture& capture,
      CUgraph_st* nodes,
      std::vector<PoolId> pools);
  void prepare();
  template <typename Visit>
  bool forEachCheck(const Visit& visit);
  bool collect(bool for_replay, std::vector<Finding>& findings);
  void decideOnReplay();
  void dismiss(ArrayRef<Finding> findings, size_t rules);
  void warnOfGaps();
  [[noreturn]] void throwUnchecked();
  std::shared_ptr<Handler> handler();

  const Mode mode_;
  // The program asked for the check, and wants an error rather than a warning.
  const bool required_;
  const bool is_recapture_;
  const uint64_t number_;
  const std::shared_ptr<WatchList> inputs_;
  const std::shared_ptr<Coverage> coverage_ = std::make_shared<Coverage>();
  // Set before the capture begins.
  std::shared_ptr<Transcript> transcript_;
  Trace began_at_;
  uint64_t losses_before_ = 0;
  bool prepared_ = false;
  std::atomic<bool> blind_{false};
  std::atomic<bool> captured_{false};
  std::atomic<bool> has_dismissals_{false};
  std::atomic<bool> has_whole_transcript_{false};

  // Guards all below. It is never held while the handler reports.
  std::mutex mutex_;
  std::shared_ptr<Handler> handler_ = std::make_shared<Handler>();
  std::shared_ptr<Capture> capture_;
  bool failed_ = false;
  // Each with its kind.
  std::vector<std::pair<std::string_view, std::unique_ptr<Check>>> checks_;
  std::vector<BlockPtr> graph_allocations_;
  // The kind and the input of each finding that the handler has let pass.
  std::set<std::pair<std::string_view, uint64_t>> dismissed_;
  // The version of the rules under which it did.
  std::atomic<size_t> rules_{0};
  PoolId pool_ = kDefaultPool;
  DeviceIndex device_ = -1;
  Tick opened_ = 0;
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
  void afterReplay() {}
  void checkNow() {}
  bool hasFailed() { return true; }
  std::vector<Input> inputs() { return {}; }
  GraphInfo info() { return {}; }
  // clang-format on
};
} // namespace c10::cuda::liveness

#endif
