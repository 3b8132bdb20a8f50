#pragma once

#include <ATen/cuda/liveness/record/Log.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/cuda/liveness/Coverage.h>

namespace c10::cuda::liveness {

class Capture;

struct OpStart {
  const at::RecordFunction& function;
  const OpType& type;
  // No other op is running on its thread.
  bool is_outermost;
  // A copy of its entry. Null if it is not logged.
  const Op* op;
  Index index;
};

// Lets a layer hear of each op of a detailed capture, and of the outermost ops
// of any other. It runs on the op's thread, which may not work for the capture.
struct OpObserver {
  virtual ~OpObserver() = default;
  virtual void onOpen(const std::shared_ptr<Capture>& /*capture*/) {}
  virtual void onOp(const OpStart& /*start*/, Capture& /*capture*/) {}
  // The calling thread may just have used an input for the first time.
  virtual void onNewInput() {}
  // The record's handles are valid only until it returns.
  virtual void onNodesRead(const Record& /*record*/) {}
};

// One capture under way. While any is open, a RecordFunction callback logs the
// ops of every thread. Thread safe.
class TORCH_CUDA_CPP_API Capture {
 public:
  // The current stream has begun to capture.
  static std::shared_ptr<Capture> open(
      uint64_t id,
      const std::shared_ptr<Record>& record,
      std::shared_ptr<Coverage> coverage,
      std::vector<std::shared_ptr<OpObserver>> observers);

  Capture(uint64_t id, std::shared_ptr<Record> record);
  C10_DISABLE_COPY_AND_ASSIGN(Capture);
  ~Capture() = default;

  // Nothing once the capture has ended or failed.
  std::optional<CaptureInfo> info() const;
  // The calling thread may just have launched outside any op. Returns whether
  // it has.
  bool markCurrentStream();
  // Fills in the record's nodes. No other thread may be adding to the graph.
  void readNodes(CUgraph graph);
  bool hasReadNodes() const {
    return has_read_nodes_ && !is_closed_;
  }
  // Stops the log, and drops the table's history of the capture.
  void close();

  const CUDAStream origin = getCurrentCUDAStream();
  Log log;

 private:
  friend struct OpCallback;

  const uint64_t id_;
  const std::shared_ptr<Record> record_;
  std::shared_ptr<Coverage> coverage_;
  std::vector<std::shared_ptr<OpObserver>> observers_;
  std::atomic<bool> has_read_nodes_{false};
  std::atomic<bool> is_closed_{false};
};

} // namespace c10::cuda::liveness
