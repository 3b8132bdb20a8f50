#pragma once

#include <c10/cuda/liveness/DeleterHook.h>
#include <torch/csrc/autograd/python_variable.h>

// Looks at tensors without running any Python code.
namespace torch::cuda::liveness {

using c10::cuda::liveness::Address;

inline bool isTensor(PyObject* object) {
  auto* tensor_class = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  return object != nullptr &&
      PyType_IsSubtype(Py_TYPE(object), tensor_class) != 0;
}

// Like data_ptr(), but 0 for a tensor with no plain memory.
inline Address dataAddress(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return 0;
  }
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || impl.is_python_dispatch() ||
      impl.has_symbolic_sizes_strides()) {
    return 0;
  }
  const Address start = c10::cuda::liveness::addressOf(*storage);
  return start != 0 ? start + impl.storage_offset() * impl.itemsize() : 0;
}

} // namespace torch::cuda::liveness
