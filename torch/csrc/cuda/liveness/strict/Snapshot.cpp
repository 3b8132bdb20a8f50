#include <torch/csrc/cuda/liveness/strict/Snapshot.h>

#include <c10/core/DynamicCast.h>
#include <torch/csrc/cuda/liveness/names/Modules.h>
#include <torch/csrc/utils/pythoncapi_compat.h>

namespace torch::cuda::liveness {
namespace {

// An optimizer's attributes hold groups, which hold tuples of numbers.
constexpr int kMaxDepth = 4;

// Takes over a new reference. A failed search gives None, but Ctrl-C goes on.
py::object orNone(PyObject* found) {
  if (found == nullptr && PyErr_Occurred() != nullptr) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {
      throw py::error_already_set();
    }
    PyErr_Clear();
  }
  return found ? py::reinterpret_steal<py::object>(found) : py::none();
}

py::object partOf(PyObject* object, PyObject* key) {
  PyObject* part = nullptr;
  if (PyDict_Check(object)) {
    PyDict_GetItemRef(object, key, &part);
  } else if (PyList_Check(object) && key == Py_None) {
    return py::int_(py::len(object));
  } else if (isModule(object) || isOptimizer(object) || isTensor(object)) {
    // A ScriptModule's flag and a subclass's slots are in no __dict__.
    if (PyDict_GetItemRef(attributesOf(object).ptr(), key, &part) == 0) {
      part = PyObject_GetAttr(object, key);
    }
  } else if (object != Py_None) {
    part = PyObject_GetItem(object, key);
  }
  return orNone(part);
}

py::object freezeTensor(const at::Tensor& tensor) {
  const Address address = dataAddress(tensor);
  if (address != 0 && tensor.is_cpu() && tensor.numel() == 1 &&
      tensor.itemsize() > 1 && !tensor.is_complex() && !tensor.is_quantized()) {
    return py::float_(
        c10::fetch_and_cast<double>(
            tensor.scalar_type(), tensor.const_data_ptr()));
  }
  return py::bytes(reinterpret_cast<const char*>(&address), sizeof(address));
}

} // namespace

py::object attributesOf(py::handle object) {
  return orNone(PyObject_GenericGetDict(object.ptr(), nullptr));
}

py::object lookUp(py::handle object, const Path& path) {
  auto value = py::reinterpret_borrow<py::object>(object);
  for (const py::object& key : path) {
    value = partOf(value.ptr(), key.ptr());
  }
  return value;
}

py::object freeze(py::handle value, int depth) {
  PyObject* object = value.ptr();
  if (isTensor(object)) {
    return dataAddress(value) == 0 && depth < kMaxDepth
        ? py::make_tuple(idOf(value), freeze(attributesOf(value), depth + 1))
        : freezeTensor(THPVariable_Unpack(object));
  }
  if (depth == 0 && isModule(object)) {
    return py::weakref(value);
  }
  if (depth < kMaxDepth && (PyList_Check(object) || PyTuple_Check(object))) {
    py::list items;
    for (const py::handle item : value) {
      items.append(freeze(item, depth + 1));
    }
    return py::tuple(items);
  }
  if (depth < kMaxDepth && PyDict_Check(object)) {
    py::dict items;
    forEachItem(value, [&](py::handle key, py::handle item) {
      const py::int_ id(idOf(key));
      items[PyUnicode_Check(key.ptr()) ? key : py::handle(id)] =
          freeze(item, depth + 1);
    });
    return py::object(std::move(items));
  }
  const bool is_number = PyNumber_Check(object) && !PySequence_Check(object);
  const bool stays = is_number || PyUnicode_Check(object) || value.is_none();
  return py::reinterpret_borrow<py::object>(stays ? object : Py_Ellipsis);
}

bool isStill(py::handle value, py::handle then) {
  if (PyBytes_CheckExact(then.ptr())) {
    const Address now = dataAddress(value);
    return std::memcmp(&now, PyBytes_AS_STRING(then.ptr()), sizeof(now)) == 0;
  }
  return PyWeakref_CheckRef(then.ptr())
      ? isModule(value.ptr()) && py::weakref(value).is(then)
      : freeze(value).equal(then);
}

} // namespace torch::cuda::liveness
