#pragma once

#include <ATen/cuda/liveness/Driver.h>
#include <ATen/cuda/liveness/record/Record.h>
#include <ATen/record_function.h>
#include <c10/util/hash.h>

#include <thread>

namespace c10::cuda::liveness {

// Some nodes of the graph, at a moment when `op` was running. All that they
// wait for belongs to that op too, unless an earlier mark leads to it.
struct Mark {
  SmallVector<CUgraphNode, 2> nodes;
  Index op = kNone;
  // When the whole graph was last looked at, when the same stream was, and now.
  Tick all_after = 0;
  Tick after = 0;
  Tick by = 0;
  // It is of another capture, which may be the body of a conditional node.
  bool is_elsewhere = false;
  Trace trace;
  Index ops_before = kNone;
};

// Appends what a capture runs to its Record, and reads no node. Thread safe.
class Log {
 public:
  // `on_new_input` runs with no lock held.
  Log(Record& record, uint64_t capture_id, std::function<void()> on_new_input)
      : record_(record),
        capture_id_(capture_id),
        on_new_input_(std::move(on_new_input)) {}

  // Whether the calling thread works for this capture, as far as is known.
  bool mayIncludeThisThread();
  bool isOnFirstThread() const {
    return std::this_thread::get_id() == first_thread_;
  }

  // These credit new nodes to the op that the calling thread is running. The
  // first returns whether the stream has any.
  bool mark(CUstream stream, const CaptureInfo& info);
  // It covers every stream, and costs as much as the whole graph. It does
  // nothing once another thread may be adding nodes. Returns their number.
  size_t markWholeGraph(CUgraph graph);

  // Returns the op's position, and a copy of its entry.
  std::pair<Index, Op> beginOp(
      const at::RecordFunction& function,
      const OpType& type,
      bool is_captured);
  void endOp(const at::RecordFunction& function, Index index);

  // Calls `read` while no thread can append, with the marks and the time of the
  // last look at the whole graph.
  void read(function_ref<void(ArrayRef<Mark>, Tick)> read);
  // From now on it leaves the record alone.
  void close();

 private:
  struct Thread {
    std::thread::id id;
    // Innermost last.
    SmallVector<Index, 8> running;
  };
  struct Place {
    CUstream stream = nullptr;
    SmallVector<CUgraphNode, 2> frontier;
    Tick looked_at = 0;
  };

  // All of these need the lock.
  Thread& thisThread();
  Place& placeOf(CUstream stream);
  void addMark(Mark mark, std::unique_lock<std::mutex>& lock);
  void addArgument(const IValue& value, uint16_t position, bool in_list);
  void addOperand(const TensorImpl& part, uint16_t position, Index op);
  void addResult(const TensorImpl& part, Index op);
  bool isInOwnPool(Address address);

  Record& record_;
  const uint64_t capture_id_;
  const std::function<void()> on_new_input_;
  const std::thread::id first_thread_ = std::this_thread::get_id();

  // Never held while the GIL is taken.
  std::mutex mutex_;
  bool is_closed_ = false;
  std::vector<Mark> marks_;
  SmallVector<Thread, 2> threads_{Thread{first_thread_}};
  SmallVector<Place, 2> places_;
  size_t listed_nodes_ = 0;
  Tick listed_at_ = 0;
  // Those that addresses were found in. Most spare us the table's lock.
  BlockIndex segments_;
  // By the tensor's address and storage, and the op's name.
  using SightingKey = std::tuple<Address, const void*, const void*>;
  ska::flat_hash_map<SightingKey, Index, hash<SightingKey>> sightings_;
  ska::flat_hash_set<const OpType*> types_seen_;
};

} // namespace c10::cuda::liveness
