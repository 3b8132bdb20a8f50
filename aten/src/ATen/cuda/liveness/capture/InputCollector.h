#pragma once

#include <ATen/cuda/liveness/capture/Attribution.h>
#include <ATen/cuda/liveness/capture/MovableMap.h>
#include <c10/util/hash.h>

#include <tuple>

namespace c10::cuda::liveness {

// What must be noted at once, for nodes that are read long after their launch.
struct LaunchSnapshot {
  Trace trace;
  Tick time = 0;
  // What lay at the address of each of the op's tensors.
  MovableMap<Address, AllocationTable::Location> arguments;
};

// Where in the program some nodes were added. Its stacks are taken only if one
// of them makes a new use.
class CallSite {
 public:
  // `fallback` stands in on a thread that runs no Python, such as autograd's.
  CallSite(
      std::string_view op,
      bool exact,
      const Trace* fallback,
      const LaunchSnapshot* snapshot = nullptr)
      : op_(op), fallback_(fallback), snapshot_(snapshot), exact_(exact) {}

  // Spares it a walk of the Python stack.
  void setPythonTrace(std::optional<Trace> trace) {
    trace_ = std::move(trace);
  }
  std::string_view op();
  Use use(const Reference& reference, bool needs_cpp_stack = true);
  // True once after each time that it took the stacks.
  bool takeNewStack() {
    return std::exchange(has_new_stack_, false);
  }
  // Null if the thread is still at the launch.
  const LaunchSnapshot* snapshot() const {
    return snapshot_;
  }

 private:
  std::string_view op_;
  const Trace* fallback_;
  const LaunchSnapshot* snapshot_;
  std::optional<Trace> trace_;
  bool exact_;
  bool interned_ = false;
  bool has_cpp_stack_ = false;
  bool has_new_stack_ = false;
};

// A use of an address that the table does not know.
struct UnknownAddress {
  Use use;
  bool may_be_numbers = false;
};

// Sorts the references of one capture into the graph's inputs, its own memory
// and unknown addresses. Thread safe.
class InputCollector {
 public:
  // `on_new_input` runs on the thread of the use, with no lock held.
  InputCollector(
      AllocationTable& table,
      WatchList& inputs,
      PoolId pool,
      std::function<void()> on_new_input = [] {});
  C10_DISABLE_COPY_AND_ASSIGN(InputCollector);
  ~InputCollector();

  // `launched_after` is when the nodes were last known not to exist. Returns
  // what lies at the address.
  AllocationTable::Location record(
      const Reference& reference,
      Launch::Kind kind,
      CallSite& site,
      Tick launched_after);

  LaunchSnapshot snapshot(const Launch& launch, bool is_copy);

  // An op returned a new tensor that is not the caching allocator's.
  void bornInCapture(const TensorArgument& output);
  // Inductor makes its pinned staging buffers without an op, then fills them.
  void filledOnHost(const TensorArgument& pinned);
  // The graph itself allocates this range at each launch (cudaMallocAsync).
  void allocatedByGraph(const Allocation& allocation);

  Tick opened() const {
    return opened_;
  }
  bool isBornHere(const AllocationTable::Location& location) const;

  struct Leftovers {
    std::vector<UnknownAddress> unknown;
    // The blocks that any private pool gave out during the capture.
    std::vector<BlockPtr> births;
    std::vector<Allocation> graph_allocations;
  };
  // Ends the capture, which ran on `streams`. Frees in its pool are normal.
  Leftovers finish(ArrayRef<void*> streams, CallSite& site);

 private:
  BlockPtr watchArgument(const TensorArgument& argument, PoolId pool);
  AllocationTable::Location place(
      const Reference& reference,
      Tick launched_after);
  AllocationTable::Location placeAsAtLaunch(
      const Reference& reference,
      const LaunchSnapshot& snapshot,
      Tick launched_after);
  void watchMapping(
      const Allocation& range,
      const Reference& why,
      CallSite& site);
  void noteDeadImports();
  void watchOtherPools(ArrayRef<void*> streams, CallSite& site);
  bool isAllocatedByGraph(Address address);
  bool isNew(Tick block, WatchList::UseKey use);
  bool isNewUse(const Block& block, const Reference& reference, CallSite& site);

  AllocationTable& table_;
  WatchList& inputs_;
  const PoolId pool_;
  const std::function<void()> on_new_input_;
  const Tick opened_;

  // Guards all below.
  std::mutex mutex_;
  // All but the first use of each input, which is on the watch list.
  using Key = std::tuple<Tick, Address, const void*, const void*>;
  ska::flat_hash_set<Key, hash<Key>> seen_;
  Leftovers leftovers_;
  ska::flat_hash_set<Address> filled_on_host_;
  BlockIndex graph_allocation_index_;
};

} // namespace c10::cuda::liveness
