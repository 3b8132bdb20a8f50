#include <torch/csrc/cuda/liveness/PythonHandler.h>

#include <c10/util/env.h>
#include <c10/util/hash.h>
#include <torch/csrc/cuda/liveness/Converter.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>

#include <thread>

namespace torch::cuda::liveness {
namespace {

using c10::cuda::liveness::Action;

std::atomic<size_t> rule_changes{0};
std::atomic<const char*> rules_variable{""};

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
    : reporter_(std::make_unique<py::object>(std::move(reporter))) {}

PythonHandler::~PythonHandler() {
  destroyWithGil(std::move(reporter_));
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
    return callMethod(*reporter_, "report", arguments).cast<bool>();
  } catch (py::error_already_set& error) {
    if (action != Action::WarnAtRelease) {
      throw;
    }
    putAside(error, "the release of a CUDA graph");
    return true;
  }
}

void rulesChanged() {
  ++rule_changes;
}

void watchRulesVariable(const std::string& name) {
  static const std::string& first = *new std::string(name);
  rules_variable = first.c_str();
}

size_t PythonHandler::rulesVersion() {
  return c10::get_hash(
      rule_changes.load(), c10::utils::get_env(rules_variable).value_or(""));
}

void PythonHandler::warn(const c10::cuda::liveness::CoverageGap& gap) {
  const py::gil_scoped_acquire gil;
  try {
    callMethod(*reporter_, "warn", py::make_tuple(Converter().convert(gap)));
  } catch (py::error_already_set& error) {
    putAside(error, "a warning about a CUDA graph");
  }
}

} // namespace torch::cuda::liveness
