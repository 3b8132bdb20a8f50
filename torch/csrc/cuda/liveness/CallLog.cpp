#include <torch/csrc/cuda/liveness/CallLog.h>

#include <torch/csrc/cuda/liveness/DictChanges.h>
#include <torch/csrc/cuda/liveness/Modules.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>

namespace torch::cuda::liveness {
namespace {

uintptr_t idOf(py::handle object) {
  return reinterpret_cast<uintptr_t>(object.ptr());
}

// Null unless `dict` is one, and has such an entry of that type.
PyObject* entryOf(py::handle dict, const char* key, PyTypeObject& type) {
  PyObject* value = dict && PyDict_Check(dict.ptr())
      ? PyDict_GetItemString(dict.ptr(), key)
      : nullptr;
  return value != nullptr && PyObject_TypeCheck(value, &type) ? value : nullptr;
}

bool hasGradient(py::handle group) {
  PyObject* parameters = entryOf(group, "params", PyList_Type);
  for (Py_ssize_t i = 0; parameters && i < PyList_GET_SIZE(parameters); ++i) {
    PyObject* parameter = PyList_GET_ITEM(parameters, i);
    if (isTensor(parameter) && THPVariable_Unpack(parameter).is_leaf() &&
        THPVariable_Unpack(parameter).grad().defined()) {
      return true;
    }
  }
  return false;
}

} // namespace

void CallLog::noteOp(
    const c10::cuda::liveness::Trace& trace,
    std::optional<bool> training) {
  {
    const size_t chain = takeCallers().hash;
    const std::lock_guard lock(mutex_);
    if (chain == 0 || (!seen_.insert(chain).second && !training.has_value())) {
      return;
    }
  }
  const c10::SmallVector<PyObject*, 16> callers = findCallers();
  const py::gil_scoped_acquire gil;
  const py::error_scope pending_error;
  PyObject* innermost = nullptr;
  for (auto next = callers.rbegin(); next != callers.rend(); ++next) {
    PyObject* caller = outOfCell(*next);
    if (isModule(caller)) {
      innermost = caller;
      if (traces.emplace(idOf(caller), trace).second) {
        modules[py::int_(idOf(caller))] = py::weakref(py::handle(caller));
      }
    } else if (
        isOptimizer(caller) && traces.emplace(idOf(caller), trace).second) {
      noteOptimizer(caller);
    }
  }
  if (training.has_value() && innermost != nullptr) {
    training_flags[py::int_(idOf(innermost))] = *training;
    traces[idOf(innermost)] = trace;
  }
}

// A wrapper has neither attribute, and the optimizer inside it is noted too.
void CallLog::noteOptimizer(py::handle optimizer) {
  const py::object attributes = attributesOf(optimizer);
  PyObject* groups = entryOf(attributes, "param_groups", PyList_Type);
  PyObject* state = entryOf(attributes, "state", PyDict_Type);
  if (groups == nullptr || state == nullptr) {
    return;
  }
  py::list copies;
  py::list have_gradients;
  for (const py::handle group : py::reinterpret_borrow<py::list>(groups)) {
    if (!PyDict_Check(group.ptr())) {
      return;
    }
    copies.append(py::reinterpret_steal<py::object>(PyDict_Copy(group.ptr())));
    have_gradients.append(hasGradient(group));
  }
  py::dict keys;
  for (const auto& [owner, entries] : py::reinterpret_borrow<py::dict>(state)) {
    if (PyDict_Check(entries.ptr())) {
      keys[py::int_(idOf(owner))] =
          py::reinterpret_steal<py::object>(PyDict_Keys(entries.ptr()));
    }
  }
  optimizers[py::int_(idOf(optimizer))] =
      py::make_tuple(py::weakref(optimizer), copies, have_gradients, keys);
}

} // namespace torch::cuda::liveness
