#include <torch/csrc/cuda/liveness/strict/CallLog.h>

#include <ATen/cuda/liveness/record/Arguments.h>
#include <c10/cuda/liveness/Stacks.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/names/Callers.h>
#include <torch/csrc/cuda/liveness/names/Modules.h>

namespace torch::cuda::liveness {
namespace {

std::atomic<int> open_logs{0};
struct Logs : std::vector<std::weak_ptr<CallLog>> {};
vectorcallfunc plain_call = nullptr;

void tellOpenLogs(Event event, bool starts, c10::ArrayRef<PyObject*> args) {
  c10::SmallVector<std::weak_ptr<CallLog>, 4> references;
  {
    const Locked<Logs> logs;
    references.append(logs->begin(), logs->end());
  }
  for (const auto& reference : references) {
    if (const auto log = reference.lock(); log && log->is_open) {
      try {
        log->onEvent(event, starts, args);
      } catch (const std::exception&) {
        log->has_lost_events = true;
      }
    }
  }
}

template <Event kEvent>
PyObject* call(PyObject* fn, PyObject* const* args, size_t n, PyObject* names) {
  const c10::ArrayRef<PyObject*> arguments(args, PyVectorcall_NARGS(n));
  if (open_logs == 0 || arguments.empty()) {
    return plain_call(fn, args, n, names);
  }
  tellOpenLogs(kEvent, /*starts=*/true, arguments);
  PyObject* result = plain_call(fn, args, n, names);
  const py::error_scope pending_error;
  tellOpenLogs(kEvent, /*starts=*/false, arguments);
  return result;
}

// Python 3.11 alone skips a function's vectorcall when Python calls it, unless
// frames have an evaluator. One that Dynamo has set does as well as ours.
void keepCallsVisible([[maybe_unused]] bool wanted) {
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030C0000
  const _PyFrameEvalFunction plain = _PyEval_EvalFrameDefault;
  const _PyFrameEvalFunction ours = [](auto* thread, auto* frame, int throws) {
    return _PyEval_EvalFrameDefault(thread, frame, throws);
  };
  PyInterpreterState* python = PyInterpreterState_Get();
  if (_PyInterpreterState_GetEvalFrameFunc(python) == (wanted ? plain : ours)) {
    _PyInterpreterState_SetEvalFrameFunc(python, wanted ? ours : plain);
  }
#endif
}

// What the op was told of training, if that decides what it computes.
std::optional<bool> trainingFlagOf(
    std::string_view op,
    c10::ArrayRef<const c10::IValue> inputs) {
  const auto flag_at = [&](size_t index) {
    return index < inputs.size() && inputs[index].isBool()
        ? std::optional(inputs[index].toBool())
        : std::nullopt;
  };
  if (op == "aten::batch_norm" || op == "aten::instance_norm") {
    const bool has_statistics = inputs.size() > 3 && inputs[3].isTensor() &&
        inputs[3].toTensor().defined();
    return has_statistics ? flag_at(5) : std::nullopt;
  }
  if (op == "aten::rrelu" || op == "aten::rrelu_") {
    return flag_at(3);
  }
  const auto* rate =
      std::find_if(inputs.begin(), inputs.end(), [](auto& input) {
        return input.isDouble();
      });
  if (rate == inputs.end() || rate->toDouble() == 0) {
    return std::nullopt;
  }
  // It has no flag. Its callers pass a rate of 0 instead.
  if (op == "aten::scaled_dot_product_attention") {
    return true;
  }
  const bool drops = op.find("dropout") != op.npos || op == "aten::lstm" ||
      op == "aten::gru" || op == "aten::rnn_tanh" || op == "aten::rnn_relu";
  return drops ? flag_at(rate - inputs.begin() + 1) : std::nullopt;
}

bool hasGradient(py::handle value) {
  return isTensor(value.ptr()) && THPVariable_Unpack(value.ptr()).is_leaf() &&
      THPVariable_Unpack(value.ptr()).grad().defined();
}

} // namespace

void reportCallsOf(py::handle function, uint8_t event) {
  if (!PyFunction_Check(function.ptr())) {
    return;
  }
  auto* target = reinterpret_cast<PyFunctionObject*>(function.ptr());
  plain_call = plain_call != nullptr ? plain_call : target->vectorcall;
  const std::array calls{
      &call<Event::Call>, &call<Event::Assign>, &call<Event::Step>};
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(target, calls.at(event));
#else
  target->vectorcall = calls.at(event);
#endif
}

void CallLog::open(const std::shared_ptr<CallLog>& log) {
  log->noteCallers({});
  {
    const Locked<Logs> logs;
    if (open_logs == 0) {
      logs->clear();
    }
    logs->push_back(log);
    log->is_open = true;
    ++open_logs;
  }
  keepCallsVisible(true);
}

void CallLog::close() {
  if (is_open.exchange(false)) {
    keepCallsVisible(--open_logs != 0);
  }
}

void CallLog::onOpen(const std::shared_ptr<Capture>& capture) {
  const auto info = capture->info();
  const std::lock_guard lock(mutex_);
  capture_ = {capture->origin.device_index(), info ? info->id : 0};
}

bool CallLog::isOnCapturingStream() {
  std::unique_lock lock(mutex_);
  const auto [device, id] = capture_;
  lock.unlock();
  const auto info = id != 0
      ? captureInfo(c10::cuda::getCurrentCUDAStream(device).stream())
      : std::nullopt;
  return info && info->id == id;
}

void CallLog::onOp(const OpStart& start, Capture& /*capture*/) {
  const bool is_own_thread = PyThread_get_thread_ident() == thread_;
  if (is_own_thread && start.type.name == "TorchDynamo Cache Lookup") {
    ran_compiled_code = true;
  }
  const auto* op = start.op;
  if (op == nullptr || !op->is_captured || op->is_autograd_node ||
      !canUsePython() || PyGILState_GetThisThreadState() == nullptr) {
    return;
  }
  const std::optional<bool> training =
      trainingFlagOf(start.type.name, inputsOf(start.function));
  if (op->is_in_aten_op && !training.has_value()) {
    return;
  }
  const Trace& at = op->trace;
  if (is_own_thread && !training.has_value()) {
    const std::lock_guard lock(mutex_);
    for (const uintptr_t module : running_) {
      traces_.emplace(module, at);
    }
    if (!running_.empty()) {
      return;
    }
  }
  const Gil gil;
  const py::error_scope pending_error;
  const uintptr_t module = is_open ? noteCallers(at) : 0;
  if (module != 0 && training.has_value() &&
      !assigned.contains(py::make_tuple(module, "training"))) {
    flags[py::make_tuple(module, *training)] = py::none();
    const std::lock_guard lock(mutex_);
    traces_[module] = at;
  }
}

// The frames also show a direct call of forward(), a call on another thread,
// and one that began before the capture. Returns the innermost module.
uintptr_t CallLog::noteCallers(const Trace& at) {
  const auto callers = findCallers({kModuleCall, kModuleForward});
  uintptr_t innermost = 0;
  for (auto caller = callers.rbegin(); caller != callers.rend(); ++caller) {
    if (isModule(caller->ptr())) {
      innermost = idOf(*caller);
      modules[py::int_(innermost)] = py::weakref(py::handle(*caller));
      const std::lock_guard lock(mutex_);
      if (at.python) {
        traces_.emplace(innermost, at);
      }
    }
  }
  return innermost;
}

void CallLog::onEvent(Event event, bool starts, c10::ArrayRef<PyObject*> args) {
  // A hook can step an optimizer on autograd's thread. The frames show the
  // modules that such a thread calls.
  if (PyThread_get_thread_ident() != thread_ &&
      (event == Event::Call || !isOnCapturingStream())) {
    return;
  }
  const py::handle self = args[0];
  if (event == Event::Step) {
    noteStep(self, starts);
  } else if (event == Event::Assign && starts) {
    // Only train() is passed no name.
    const bool has_name = args.size() > 1 && PyUnicode_CheckExact(args[1]);
    assigned.add(
        py::make_tuple(
            idOf(self), has_name ? py::str(args[1]) : py::str("training")));
  } else if (event == Event::Call && starts && isModule(self.ptr())) {
    if (running_.empty()) {
      noteCallers({});
    }
    modules[py::int_(idOf(self))] = py::weakref(self);
    const std::lock_guard lock(mutex_);
    running_.push_back(idOf(self));
  } else if (event == Event::Call && !running_.empty()) {
    const std::lock_guard lock(mutex_);
    running_.resize(running_.size() - (running_.back() == idOf(self)));
  }
}

// A wrapper has no groups of its own, and the optimizer inside it steps too.
void CallLog::noteStep(py::handle optimizer, bool starts) {
  const py::int_ id(idOf(optimizer));
  if (!isOptimizer(optimizer.ptr())) {
    return;
  }
  const py::object attributes = attributesOf(optimizer);
  const py::object groups = lookUp(attributes, {py::str("param_groups")});
  if (!starts && steps.contains(id)) {
    steps[id][py::int_(-1)] = freeze(attributes);
  }
  if (!starts || !PyList_Check(groups.ptr())) {
    return;
  }
  if (!steps.contains(id)) {
    const py::object now = freeze(attributes);
    steps[id] =
        py::list(py::make_tuple(py::weakref(optimizer), py::set(), now, now));
    const Trace trace = captureTrace(/*with_cpp=*/false);
    const std::lock_guard lock(mutex_);
    traces_[idOf(optimizer)] = trace;
  }
  py::set with_gradients = steps[id][py::int_(1)];
  for (size_t i = 0; i < py::len(groups); ++i) {
    const py::list all(lookUp(groups, {py::int_(i), py::str("params")}));
    if (std::any_of(all.begin(), all.end(), hasGradient)) {
      with_gradients.add(i);
    }
  }
}

std::optional<Trace> CallLog::traceOf(uintptr_t owner) {
  const std::lock_guard lock(mutex_);
  const auto found = traces_.find(owner);
  return found != traces_.end() ? std::optional(found->second) : std::nullopt;
}

} // namespace torch::cuda::liveness
