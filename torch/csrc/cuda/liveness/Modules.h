#pragma once

#include <c10/cuda/liveness/DeleterHook.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_set>

// Reads modules and tensors, which is too slow in Python to do at each capture.
// It runs no Python code, and needs the GIL.
namespace torch::cuda::liveness {

using c10::cuda::liveness::Address;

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

// The garbage collector's objects of a class. Python code cannot do this: while
// it held the list of all objects, another thread could fail to grow a tuple.
py::list findInstances(py::handle type, bool only_young = false);

// The start of the storage of each tensor that the module itself has, as a
// parameter, a buffer or a plain attribute.
std::vector<Address> storagesOf(py::handle module);
// Its plain attributes that are tensors, by name.
py::dict tensorAttributesOf(py::handle module);
// Its children whose ids are given, by name. Those of a class in `containers`
// also count if they hold such a module.
py::dict childrenAmong(
    py::handle module,
    const py::dict& ids,
    const py::tuple& containers);

// A parameter or buffer: vars(module)[registry][key].
struct C10_HIDDEN ModuleTensor {
  py::handle module;
  py::handle registry;
  py::handle key;
  bool is_parameter;
  const at::Tensor& tensor;
  // From the root that the walk began at.
  std::string path;
};

// Visits the tensors of modules and their submodules, each module once.
class C10_HIDDEN ModuleWalker {
 public:
  explicit ModuleWalker(std::function<void(const ModuleTensor&)> visit)
      : visit_(std::move(visit)) {}

  void walk(py::handle module, const std::string& prefix = "");
  // Leaves out the submodules.
  void visitOwn(py::handle module, const std::string& prefix = "");

 private:
  std::function<void(const ModuleTensor&)> visit_;
  std::unordered_set<PyObject*> visited_;
  const py::str parameters_{"_parameters"};
  const py::str buffers_{"_buffers"};
  const py::str modules_{"_modules"};
};

// The paths of the module's parameters, gradients and buffers, by address. Then
// the subclasses among them that may wrap other tensors, with their paths.
std::pair<py::dict, py::list> namesByAddress(py::handle module);

} // namespace torch::cuda::liveness
