#pragma once

#include <ATen/cuda/liveness/record/Capture.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>
#include <torch/csrc/cuda/liveness/strict/Snapshot.h>

namespace torch::cuda::liveness {

using namespace c10::cuda::liveness; // NOLINT(google-*-using-namespace)

enum class Event : uint8_t { Call, Assign, Step };

// From now on, each call of this Python method is that Event of its `self`. We
// set the function's vectorcall, since Dynamo guards on PyTorch's global hooks
// and on what a class holds, and would compile again inside the capture.
void reportCallsOf(py::handle function, uint8_t event);

// What a strict capture was seen to do, and the guards that Python then makes.
// Objects are known by their ids. Create and destroy it with the GIL.
class C10_HIDDEN CallLog : public OpObserver {
 public:
  // Until it is closed, it hears of the events on the calling thread, and of
  // those on any other whose stream is part of the capture.
  static void open(const std::shared_ptr<CallLog>& log);
  void close();
  ~CallLog() override {
    close();
    ++generation;
  }

  void onOpen(const std::shared_ptr<Capture>& capture) override;
  void onOp(const OpStart& start, Capture& capture) override;
  void onEvent(Event event, bool starts, c10::ArrayRef<PyObject*> arguments);
  // Where that module or optimizer ran. Empty if it ran no op.
  std::optional<Trace> traceOf(uintptr_t owner);

  // Weak references to the modules that were called, outermost first.
  py::dict modules;
  // Its keys are each module and flag that an op got before the step set it.
  py::dict flags;
  // Each module and name that the step assigned.
  py::set assigned;
  // For each optimizer: a weak reference, the groups that had a gradient in a
  // step, and its frozen attributes before its first step and after its last.
  py::dict steps;
  std::atomic<bool> is_open{false};
  bool ran_compiled_code = false;
  std::atomic<bool> has_lost_events{false};

  // The addresses at which the graph uses its inputs, in order.
  std::vector<Address> used;
  // For each guard: a weak reference, a path from it, and the frozen value.
  std::vector<std::tuple<py::object, Path, py::object>> snapshot;
  py::object guards;
  // Counts the graphs that have come or gone, since one can excuse another.
  static inline std::atomic<uint64_t> generation{0};

 private:
  bool isOnCapturingStream();
  uintptr_t noteCallers(const Trace& at);
  void noteStep(py::handle optimizer, bool starts);

  const unsigned long thread_ = PyThread_get_thread_ident();
  // Guards all below. No Python runs under it.
  std::mutex mutex_;
  // Its device, and its id once it has begun.
  std::pair<c10::DeviceIndex, uint64_t> capture_;
  std::vector<uintptr_t> running_;
  ska::flat_hash_map<uintptr_t, Trace> traces_;
};

} // namespace torch::cuda::liveness
