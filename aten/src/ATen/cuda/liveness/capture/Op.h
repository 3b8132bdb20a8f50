#pragma once

#include <ATen/cuda/liveness/capture/CaptureRecord.h>
#include <ATen/cuda/liveness/capture/InputCollector.h>

namespace c10::cuda::liveness {

// An operator, autograd node or profiler range running on a capturing stream.
struct Op : OpContext {
  Launch launch;
  // Its arguments, for the transcript.
  SmallVector<Value, 8> values;
  // See canDefer(). `launch` is then empty, and `name` lives for good.
  bool deferred = false;
  // It is an operator, or runs inside one.
  bool in_operator = false;
  // Its Python stack, if a strict capture has taken that already.
  std::optional<Trace> python_trace;

  // The last node that it added itself. May be null.
  const void* last_node = nullptr;
  // Where it added that, if it is ATen's and the capture is strict.
  std::optional<CallSite> site;
  // It added a node whose parameters cannot be compared in full.
  bool added_opaque_node = false;
  // These two tell of the ops that it called.
  bool callee_launched = false;
  bool callee_read_number = false;
};

} // namespace c10::cuda::liveness
