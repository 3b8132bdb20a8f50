#pragma once

#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

// Reads modules and tensors, which is too slow in Python to do at each capture.
// It needs the GIL.
namespace torch::cuda::liveness {

using c10::cuda::liveness::Address;

inline uintptr_t idOf(py::handle object) {
  return reinterpret_cast<uintptr_t>(object.ptr());
}

inline bool isTensor(PyObject* object) {
  auto* type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  return object != nullptr && PyType_IsSubtype(Py_TYPE(object), type) != 0;
}

// The classes are not there yet when the bindings are made.
void setOwnerClasses(py::handle module, py::handle optimizer);
bool isModule(PyObject* object);
bool isOptimizer(PyObject* object);

// Like data_ptr(), but 0 for a tensor with no plain memory.
inline Address dataAddress(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || impl.is_python_dispatch() ||
      impl.has_symbolic_sizes_strides()) {
    return 0;
  }
  const Address start = c10::cuda::liveness::addressOf(*storage);
  return start != 0 ? start + impl.storage_offset() * impl.itemsize() : 0;
}

inline Address dataAddress(py::handle object) {
  return isTensor(object.ptr()) ? dataAddress(THPVariable_Unpack(object.ptr()))
                                : 0;
}

// The names of the attributes in which a module keeps its parts.
struct C10_HIDDEN Registries {
  static const Registries& get();
  py::handle parameters;
  py::handle buffers;
  py::handle modules;
  py::handle attributes;
};

using VisitItem = c10::function_ref<void(py::handle key, py::handle value)>;
// Null and None have no items. A mapping that is no dict may run Python code.
void forEachItem(py::handle mapping, VisitItem visit);
// Visits one of the module's Registries.
void forEachItem(py::handle module, py::handle registry, VisitItem visit);

// The paths of the module's tensors and their gradients, by address. Then the
// subclasses among them that may wrap other tensors, with their paths.
std::pair<py::dict, py::list> namesByAddress(py::handle module);
// Whether one of those paths still leads to that address, or into a subclass.
bool leadsTo(py::handle module, py::handle path, Address address);

} // namespace torch::cuda::liveness
