#pragma once

#include <ATen/cuda/liveness/record/Capture.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>

#include <atomic>
#include <list>
#include <mutex>

namespace torch::cuda::liveness {

using c10::cuda::liveness::Trace;

enum class Event : uint8_t { Call, Assign, Step };

// From now on, each call of this Python method is that Event of its `self`. We
// set the function's vectorcall, since Dynamo guards on PyTorch's global hooks
// and on what a class holds, and would compile again inside the capture.
void reportCallsOf(py::handle function, uint8_t event);

// What a strict capture was seen to do. Objects are known by their ids. It runs
// none of the program's code. Create and destroy it with the GIL.
class C10_HIDDEN CallLog : public c10::cuda::liveness::OpObserver {
 public:
  // It hears of the events on the calling thread until it is closed.
  static void open(const std::shared_ptr<CallLog>& log);
  void close();
  ~CallLog() override;

  void onOp(
      const c10::cuda::liveness::OpStart& start,
      c10::cuda::liveness::Capture& capture) override;
  void onEvent(Event event, bool starts, c10::ArrayRef<PyObject*> arguments);
  // Where that module or optimizer ran. Empty if it ran no op.
  std::optional<Trace> traceOf(uintptr_t owner);

  // Weak references to the modules that were called, outermost first.
  py::dict modules;
  // Its keys are each module and flag that an op got before the step set it.
  py::dict flags;
  // Each module and name that the step assigned.
  py::set assigned;
  // For each optimizer: a weak reference, whether each group had a gradient,
  // and its frozen attributes before its first step and after its last.
  py::dict steps;
  std::atomic<bool> is_open{false};
  bool ran_compiled_code = false;
  std::atomic<bool> has_lost_events{false};

 private:
  uintptr_t noteCallers(const Trace& at);
  void noteStep(py::handle optimizer, bool starts);

  const unsigned long thread_ = PyThread_get_thread_ident();
  at::CallbackHandle on_compiled_code_ = at::INVALID_CALLBACK_HANDLE;
  // Guards all below. No Python runs under it.
  std::mutex mutex_;
  std::vector<uintptr_t> running_;
  ska::flat_hash_map<uintptr_t, Trace> traces_;
};

} // namespace torch::cuda::liveness
