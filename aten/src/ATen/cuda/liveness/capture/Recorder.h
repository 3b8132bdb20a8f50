#pragma once

#include <ATen/cuda/liveness/capture/InputCollector.h>
#include <ATen/cuda/liveness/capture/Op.h>
#include <ATen/cuda/liveness/capture/OpRole.h>
#include <ATen/record_function.h>

#include <mutex>

namespace c10::cuda::liveness {

// Writes the record of a strict capture. Thread safe.
class Recorder {
 public:
  struct Located {
    Reference reference;
    AllocationTable::Location location;
  };

  Recorder(const InputCollector& collector, const Trace& began_at);

  // For every op, even one that no capture is told of. Null if not ATen's.
  static void noteOp(const AtenOp* op, at::RecordScope scope);
  void startOp(const Op& op);
  void endOp(const Op& op, ArrayRef<IValue> outputs);
  // Keeps a place in the order, for nodes that are read later.
  size_t reserveStep();
  // No block born after `launched_after` is sure to be the one that was meant.
  void addNodes(
      const Op& op,
      ArrayRef<Node> nodes,
      ArrayRef<Located> uses,
      CallSite& site,
      Tick launched_after,
      size_t step);
  void addUncaptured(Step step);

  CaptureRecord finish(size_t nodes, Edges edges);

 private:
  Operand operandOf(const Located& located, CallSite& site) const;
  void addResults(const Op& op, ArrayRef<IValue> outputs, CallSite& site);
  void addEarlyDevices(const Op& op);
  void addCpuNumbers(const Op& op, CallSite& site);

  const InputCollector& collector_;
  const Trace began_at_;
  const uint64_t number_;
  // Never held while a storage is locked or dropped, which can take the GIL.
  std::mutex mutex_;
  CaptureRecord record_;
};

} // namespace c10::cuda::liveness
