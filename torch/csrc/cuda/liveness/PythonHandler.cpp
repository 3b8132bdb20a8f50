#include <torch/csrc/cuda/liveness/PythonHandler.h>

#include <c10/util/env.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/cuda/liveness/Callers.h>
#include <torch/csrc/cuda/liveness/Converter.h>
#include <torch/csrc/cuda/liveness/Modules.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>

#include <thread>

namespace torch::cuda::liveness {
namespace {

using c10::cuda::liveness::Action;

struct Rules {
  size_t changes = 0;
  std::string variable;
};

int raiseAgain(void* error) {
  const std::unique_ptr<py::error_already_set> owned(
      static_cast<py::error_already_set*>(error));
  owned->restore();
  return -1;
}

// For a caller that must go on. Ctrl-C or an exit then strikes at Python's next
// line.
void putAside(py::error_already_set& error, const char* where) {
  if (error.matches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();
  } else if (error.matches(PyExc_Exception)) {
    error.discard_as_unraisable(where);
  } else {
    Py_AddPendingCall(raiseAgain, new py::error_already_set(error));
  }
}

} // namespace

py::object callMethod(
    py::handle object,
    const char* method,
    const py::tuple& arguments) {
  const py::object function = object.attr(method);
  PyObject* result = nullptr;
  try {
    result = PyObject_CallObject(function.ptr(), arguments.ptr());
  } catch (...) {
    // At exit, Python ends a daemon thread by unwinding it without the GIL. The
    // destructors above us would crash, so it waits here for the end.
    while (true) {
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

PythonHandler::PythonHandler(py::object reporter)
    : objects_(std::make_unique<Objects>()) {
  objects_->reporter = std::move(reporter);
}

PythonHandler::~PythonHandler() {
  destroyWithGil(std::move(objects_));
}

bool PythonHandler::report(
    std::vector<c10::cuda::liveness::Finding> findings,
    const c10::cuda::liveness::GraphInfo& graph,
    Action action) {
  if (action == Action::WarnAtRelease && !canUsePython()) {
    return true;
  }
  const py::gil_scoped_acquire gil;
  const py::error_scope pending_error;
  try {
    Converter converter;
    py::list found;
    for (const auto& each : findings) {
      found.append(py::make_tuple(each.input.id, converter.convert(each)));
    }
    const py::tuple arguments = py::make_tuple(
        found, converter.convert(graph), action == Action::Raise);
    return callMethod(objects_->reporter, "report", arguments).cast<bool>();
  } catch (py::error_already_set& error) {
    if (action != Action::WarnAtRelease) {
      throw;
    }
    putAside(error, "the release of a CUDA graph");
    return true;
  }
}

void rulesChanged() {
  ++c10::cuda::liveness::Locked<Rules>()->changes;
}

void watchRulesVariable(std::string name) {
  c10::cuda::liveness::Locked<Rules>()->variable = std::move(name);
}

size_t PythonHandler::rulesVersion() {
  const c10::cuda::liveness::Locked<Rules> rules;
  return c10::get_hash(
      rules->changes,
      c10::utils::get_env(rules->variable.c_str()).value_or(""));
}

void PythonHandler::warn(const c10::cuda::liveness::CoverageGap& gap) {
  const py::gil_scoped_acquire gil;
  try {
    callMethod(
        objects_->reporter, "warn", py::make_tuple(Converter().convert(gap)));
  } catch (py::error_already_set& error) {
    putAside(error, "a warning about a CUDA graph");
  }
}

void PythonHandler::onNewInput() {
  const Gil gil;
  const py::error_scope pending_error;
  py::object outermost;
  for (const py::object& caller : findCallers({kModuleCall, kOptimizerStep})) {
    if (isOptimizer(caller.ptr())) {
      noteOwner(caller);
    } else if (isModule(caller.ptr())) {
      outermost = caller;
    }
  }
  if (outermost) {
    noteOwner(outermost);
  }
}

void PythonHandler::onOp(
    const c10::cuda::liveness::Trace& at,
    std::optional<bool> training) {
  if (listener) {
    listener->onOp(at, training);
  }
}

void PythonHandler::noteOwner(py::handle owner) {
  objects_->owners[py::int_(idOf(owner))] = py::weakref(owner);
}

py::list PythonHandler::owners() const {
  py::list alive;
  for (const auto& [id, reference] : objects_->owners) {
    if (const py::object owner = reference(); !owner.is_none()) {
      alive.append(owner);
    }
  }
  return alive;
}

std::vector<at::TensorBase> PythonHandler::findTensors(bool only_young) {
  std::vector<at::TensorBase> tensors;
  const py::gil_scoped_acquire gil;
  for (const py::handle object : findInstances(THPVariableClass, only_young)) {
    // On 2.6 the object can outlast the tensor's last reference, for as long as
    // the thread that dropped it waits for the GIL.
    const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>
        weak(THPVariable_Unpack(object.ptr()).getIntrusivePtr());
    if (auto alive = weak.lock()) {
      tensors.emplace_back(std::move(alive));
    }
  }
  return tensors;
}

} // namespace torch::cuda::liveness
