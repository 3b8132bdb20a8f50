#include <torch/csrc/cuda/liveness/Callers.h>

#include <torch/csrc/utils/pythoncapi_compat.h>

#include <algorithm>

namespace torch::cuda::liveness {
namespace {

template <typename Object>
py::object steal(Object* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

// Null if the function has deleted it.
py::object firstArgument(PyFrameObject* frame, PyCodeObject* code) {
  const py::object names = steal(PyCode_GetVarnames(code));
  PyObject* name = names ? PyTuple_GetItem(names.ptr(), 0) : nullptr;
  py::object value = steal(name ? PyFrame_GetVar(frame, name) : nullptr);
  PyErr_Clear();
#if PY_VERSION_HEX < 0x030C0000
  // The frame now has a copy of all its variables, which would keep tensors
  // alive. It stays only if the program holds it too, as from locals().
  const py::object copy = steal(PyFrame_GetLocals(frame));
  if (copy && PyDict_CheckExact(copy.ptr()) && copy.ref_count() == 2) {
    PyDict_Clear(copy.ptr());
  }
  PyErr_Clear();
#endif
  return value;
}

} // namespace

c10::SmallVector<py::object, 8> findCallers(c10::ArrayRef<const char*> names) {
  c10::SmallVector<py::object, 8> callers;
  py::object next = steal(PyThreadState_GetFrame(PyThreadState_Get()));
  while (next) {
    auto* frame = reinterpret_cast<PyFrameObject*>(next.ptr());
    const py::object held = steal(PyFrame_GetCode(frame));
    auto* code = reinterpret_cast<PyCodeObject*>(held.ptr());
    const auto is_its = [&](const char* name) {
      return PyUnicode_CompareWithASCIIString(code->co_name, name) == 0;
    };
    if (code->co_argcount > 0 &&
        std::any_of(names.begin(), names.end(), is_its)) {
      if (py::object caller = firstArgument(frame, code)) {
        callers.push_back(std::move(caller));
      }
    }
    next = steal(PyFrame_GetBack(frame));
  }
  return callers;
}

} // namespace torch::cuda::liveness
