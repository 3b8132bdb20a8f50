// Finds the tensors among Python's objects that own the memory of a kernel
// outside any op, where the caching allocator does not know that memory.
#include <ATen/cuda/liveness/record/Arguments.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>

#include <algorithm>

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

// Python code cannot do this: while it held the list of all objects, another
// thread could fail to grow a tuple.
py::list tensorObjects(bool only_young) {
  auto* wanted = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  py::list tensors;
  const py::object get = py::module::import("gc").attr("get_objects");
  const py::list objects = only_young ? get(0) + get(1) : get();
  for (const py::handle object : objects) {
    if (PyType_IsSubtype(Py_TYPE(object.ptr()), wanted) != 0) {
      tensors.append(object);
    }
  }
  return tensors;
}

struct SeenTensor {
  Allocation memory;
  WeakStorage storage;
  bool owns_memory = false;
  // Without its storage, which would keep the memory.
  FoundTensor tensor;

  // Nothing if its storage has died or moved since.
  std::optional<FoundTensor> now() const {
    FoundTensor found = tensor;
    found.storage = storage->lock();
    const bool is_there = found.storage &&
        addressOf(*found.storage) == memory.address &&
        found.storage->nbytes() == memory.size;
    return is_there ? std::optional(std::move(found)) : std::nullopt;
  }
};

// By the start of the storage.
using SeenTensors = std::shared_ptr<const std::vector<SeenTensor>>;

SeenTensors search(bool only_young) {
  auto seen = std::make_shared<std::vector<SeenTensor>>();
  const auto add = [&](const c10::TensorImpl& part) {
    c10::StorageImpl& storage = *part.unsafe_storage().unsafeGetStorageImpl();
    const Address start = addressOf(storage);
    seen->push_back(
        {{start, storage.nbytes()},
         part.unsafe_storage().getWeakStorageImpl(),
         ownsMemory(storage),
         {{},
          start + part.storage_offset() * part.itemsize(),
          c10::typeMetaToScalarType(part.dtype()),
          part.is_nested() ? c10::DimVector() : c10::DimVector(part.sizes())}});
  };
  if (canUsePython()) {
    const Gil gil;
    for (const py::handle object : tensorObjects(only_young)) {
      // On 2.6 the object can outlast the tensor's last reference, for as long
      // as the thread that dropped it waits for the GIL.
      const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>
          weak(THPVariable_Unpack(object.ptr()).getIntrusivePtr());
      if (auto alive = weak.lock()) {
        forEachPart(at::TensorBase(std::move(alive)), add);
      }
    }
  }
  std::sort(seen->begin(), seen->end(), [](auto& left, auto& right) {
    return left.memory.address < right.memory.address;
  });
  return seen;
}

const SeenTensor* bestAt(const std::vector<SeenTensor>& seen, Address address) {
  auto next = std::partition_point(seen.begin(), seen.end(), [&](auto& it) {
    return it.memory.address <= address;
  });
  const auto rank = [&](const SeenTensor& it) {
    return std::pair(it.owns_memory, it.tensor.data == address);
  };
  const SeenTensor* best = nullptr;
  // An owner starts no later than the tensors that borrow from it.
  while (next != seen.begin() &&
         ((--next)->memory.contains(address) || !next->owns_memory)) {
    if (next->memory.contains(address) &&
        (best == nullptr || rank(*next) > rank(*best))) {
      best = &*next;
    }
  }
  return best;
}

// It looks among the tensors that the last search found, then among the young
// ones, and only then searches the heap again.
class HeapSearch final : public TensorFinder {
 public:
  std::optional<FoundTensor> at(Address address) override {
    struct LastSearch {
      SeenTensors tensors = std::make_shared<std::vector<SeenTensor>>();
    };
    const auto owner_among = [&](const SeenTensors& seen) {
      const SeenTensor* best = bestAt(*seen, address);
      return best != nullptr && best->owns_memory ? best->now() : std::nullopt;
    };
    if (!all_) {
      const SeenTensors earlier = Locked<LastSearch>()->tensors;
      if (auto found = owner_among(earlier)) {
        return found;
      }
      young_ = young_ ? young_ : search(/*only_young=*/true);
      if (auto found = owner_among(young_)) {
        return found;
      }
      all_ = search(/*only_young=*/false);
      // `earlier` keeps the old ones from being dropped under the lock.
      Locked<LastSearch>()->tensors = all_;
    }
    const SeenTensor* best = bestAt(*all_, address);
    return best != nullptr ? best->now() : std::nullopt;
  }

 private:
  SeenTensors young_;
  SeenTensors all_;
};

const Layer kOwnerLayer([](py::module& module) {
  makeTensorFinder() = []() -> std::unique_ptr<TensorFinder> {
    return std::make_unique<HeapSearch>();
  };
  module.def("all_tensors", [] { return tensorObjects(/*only_young=*/false); });
});

} // namespace
} // namespace torch::cuda::liveness
