#include <ATen/EmptyTensor.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <torch/csrc/cuda/liveness/Layers.h>

namespace torch::cuda::liveness {
namespace {

// While it is held, PyTorch refuses to resize the storages of these tensors,
// unless they are empty or not on a GPU.
class SizeLock {
 public:
  explicit SizeLock(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) {
      const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
      const c10::Storage& storage = impl.unsafe_storage();
      if (storage && !impl.is_python_dispatch() && !impl.is_nested() &&
          storage.device().is_cuda() && storage.resizable() &&
          c10::cuda::liveness::addressOf(*storage.unsafeGetStorageImpl()) !=
              0) {
        held_.push_back(
            {tensor, storage, impl.sizes().vec(), impl.strides().vec()});
      }
    }
    setResizable(false);
  }
  C10_DISABLE_COPY_AND_ASSIGN(SizeLock);
  ~SizeLock() {
    setResizable(true);
  }

  // A resize that is refused has given its tensor the new shape already.
  void release() {
    setResizable(true);
    for (const Held& held : std::exchange(held_, {})) {
      c10::TensorImpl& impl = *held.tensor.unsafeGetTensorImpl();
      if (impl.unsafe_storage().is_alias_of(held.storage) &&
          at::detail::computeStorageNbytes(
              impl.sizes(),
              impl.strides(),
              impl.itemsize(),
              impl.storage_offset()) > held.storage.nbytes()) {
        impl.set_sizes_and_strides(held.sizes, held.strides);
      }
    }
  }

 private:
  struct Held {
    at::Tensor tensor;
    c10::Storage storage;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
  };

  void setResizable(bool resizable) {
    for (const Held& held : held_) {
      held.storage.unsafeGetStorageImpl()->set_resizable(resizable);
    }
  }

  std::vector<Held> held_;
};

const Layer kSizeLockBindings([](py::module& module) {
  py::class_<SizeLock>(module, "SizeLock", py::module_local())
      .def(py::init<const std::vector<at::Tensor>&>())
      .def("release", &SizeLock::release);
});

} // namespace
} // namespace torch::cuda::liveness
