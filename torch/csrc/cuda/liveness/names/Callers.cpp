#include <torch/csrc/cuda/liveness/names/Callers.h>

#include <torch/csrc/utils/pythoncapi_compat.h>

#include <algorithm>

namespace torch::cuda::liveness {
namespace {

template <typename Object>
py::object steal(Object* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

// Null if the function has deleted it.
py::object firstArgument(py::handle object) {
  auto* frame = reinterpret_cast<PyFrameObject*>(object.ptr());
  const py::object code = steal(PyFrame_GetCode(frame));
  const py::object names =
      steal(PyCode_GetVarnames(reinterpret_cast<PyCodeObject*>(code.ptr())));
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

c10::SmallVector<py::object, 8> findCallers(
    c10::ArrayRef<std::string_view> names,
    std::string_view outermost) {
  c10::SmallVector<py::object, 8> callers;
  const auto add = [&](py::handle frame) {
    if (py::object caller = frame ? firstArgument(frame) : py::object()) {
      callers.push_back(std::move(caller));
    }
  };
  py::object last;
  py::object next = steal(PyThreadState_GetFrame(PyThreadState_Get()));
  while (next) {
    auto* frame = reinterpret_cast<PyFrameObject*>(next.ptr());
    const py::object held = steal(PyFrame_GetCode(frame));
    auto* code = reinterpret_cast<PyCodeObject*>(held.ptr());
    if (code->co_argcount > 0 && PyUnicode_IS_ASCII(code->co_name)) {
      const std::string_view name(
          static_cast<const char*>(PyUnicode_DATA(code->co_name)),
          PyUnicode_GET_LENGTH(code->co_name));
      if (std::find(names.begin(), names.end(), name) != names.end()) {
        add(next);
      } else if (name == outermost) {
        last = next;
      }
    }
    next = steal(PyFrame_GetBack(frame));
  }
  add(last);
  return callers;
}

} // namespace torch::cuda::liveness
