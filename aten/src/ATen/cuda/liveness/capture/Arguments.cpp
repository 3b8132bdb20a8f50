#include <ATen/cuda/liveness/capture/Arguments.h>

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Prefetch.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

MemoryKind allocatorKind(StorageImpl& storage) {
  namespace allocator = CUDACachingAllocator;
  static const bool is_async = allocator::name() == "cudaMallocAsync";
  static const Allocator* pinned =
      at::detail::getCUDAHooks().getPinnedMemoryAllocator();

  const DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (pointer.device().is_cpu()) {
    return storage.allocator() == pinned ? MemoryKind::Pinned
                                         : MemoryKind::Pageable;
  }
  if (isFromCache(pointer)) {
    return MemoryKind::Cached;
  }
  if (hasCachingAllocator() && storage.allocator() == allocator::get()) {
    return MemoryKind::Uncached;
  }
  return is_async ? MemoryKind::Async : MemoryKind::Pluggable;
}

// False while a subclass has handed the op back to the ordinary kernel.
bool dispatchesToPython(const TensorImpl& tensor) {
  return tensor.is_python_dispatch() &&
      !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::Python);
}

template <typename Values, typename Visit>
void forEachTensor(const Values& values, const Visit& visit) {
  for (const IValue& value : values) {
    for (const IValue& item :
         value.isList() ? value.toListRef() : ArrayRef(value)) {
      if (item.isTensor()) {
        visit(item.toTensor());
      } else if (!item.isNone()) {
        break;
      }
    }
  }
}

// Whether a vendor's kernel leaves this argument alone. ATen's own kernels need
// no such list, since their parameters show what they touch.
bool isUnread(
    std::string_view op,
    std::string_view overload,
    ArrayRef<const IValue> inputs,
    size_t position) {
  const auto isZero = [&](size_t index) {
    return index < inputs.size() && inputs[index].isScalar() &&
        !inputs[index].toScalar().isSymbolic() &&
        inputs[index].toScalar().equal(0);
  };
  if (op == "aten::addmm" || op == "aten::baddbmm" || op == "aten::addbmm" ||
      op == "aten::addmv" || op == "aten::_addmm_activation") {
    const size_t beta = overload.substr(0, 5) == "dtype" ? 4 : 3;
    return position == 0 && isZero(beta);
  }
  if (op == "aten::convolution_backward" && inputs.size() > 10 &&
      inputs[10].isList()) {
    // The input serves only the weight's gradient, and the reverse.
    const auto wanted = inputs[10].toListRef();
    return (position == 1 || position == 2) && wanted.size() == 3 &&
        !wanted[2 - position].toBool();
  }
  return false;
}

bool isOverwritten(
    std::string_view op,
    std::string_view overload,
    size_t position,
    size_t count) {
  if (position == 0) {
    return op == "aten::copy_" || op == "aten::fill_" || op == "aten::zero_";
  }
  return position + 1 == count && overload.find("out") != overload.npos;
}

Launch::Kind kindOf(std::string_view name) {
  if (name.substr(0, 6) == "aten::") {
    return Launch::Kind::AtenOp;
  }
  // Autograd's nodes and profiler ranges come through RecordFunction too.
  const size_t separator = name.find("::");
  const bool is_operator = separator != name.npos &&
      name.rfind("::") == separator && name.find(' ') == name.npos;
  return is_operator ? Launch::Kind::OtherOp : Launch::Kind::NoOp;
}

// Returns how many tensors lie in lists. An optimizer passes thousands.
size_t prefetchLists(ArrayRef<const IValue> inputs) {
  size_t count = 0;
  for (const IValue& input : inputs) {
    if (input.isTensorList()) {
      for (const IValue& item : input.toListRef()) {
        ++count;
        const TensorImpl& tensor = *item.unsafeToTensorImpl();
        prefetch(&tensor, sizeof(tensor));
        prefetch(
            tensor.unsafe_storage().unsafeGetStorageImpl(),
            sizeof(StorageImpl));
      }
    }
  }
  return count;
}

bool wasPassed(Address storage, const Launch& launch) {
  const auto& idle = launch.idle_storages;
  const auto& arguments = launch.arguments;
  return std::find(idle.begin(), idle.end(), storage) != idle.end() ||
      std::any_of(arguments.begin(), arguments.end(), [&](auto& argument) {
           return argument.storage.address == storage;
         });
}

} // namespace

StorageImpl* plainStorage(const TensorImpl& tensor) {
  if (dispatchesToPython(tensor) || tensor.has_symbolic_sizes_strides()) {
    return nullptr;
  }
  StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || addressOf(*storage) == 0) {
    return nullptr;
  }
  const Device device = storage->_mutable_data_ptr_no_checks().device();
  return device.is_cuda() || device.is_cpu() ? storage : nullptr;
}

void appendTensor(const at::TensorBase& tensor, Arguments& out) {
  if (!tensor.defined()) {
    return;
  }
  const TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  StorageImpl* storage = plainStorage(impl);
  if (storage == nullptr) {
    // The casts are slow, and most such tensors are merely empty.
    if (impl.unsafe_storage()) {
      return;
    }
    if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(&impl)) {
      appendTensor(coo->indices(), out);
      appendTensor(coo->values(), out);
    } else if (
        auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(&impl)) {
      appendTensor(csr->compressed_indices(), out);
      appendTensor(csr->plain_indices(), out);
      appendTensor(csr->values(), out);
    }
    return;
  }
  TensorArgument& argument = out.emplace_back();
  argument.storage = {
      addressOf(*storage),
      storage->nbytes(),
      storage->_mutable_data_ptr_no_checks().device(),
      nullptr};
  argument.unread = impl.numel() == 0;
  // An empty tensor's offset may lie beyond its storage.
  argument.data = argument.storage.address +
      (argument.unread ? 0 : impl.storage_offset() * impl.itemsize());
  argument.memory = allocatorKind(*storage);
  argument.owns_memory =
      argument.memory == MemoryKind::Cached || ownsMemory(*storage);
  argument.handle = impl.unsafe_storage().getWeakStorageImpl();
  argument.dtype = tensor.scalar_type();
  if (!impl.is_nested()) {
    argument.shape.assign(impl.sizes().begin(), impl.sizes().end());
  }
}

bool isAllPlainMemory(
    ArrayRef<const IValue> inputs,
    function_ref<bool(Address)> accept) {
  bool plain = true;
  bool any = false;
  forEachTensor(inputs, [&](const at::Tensor& tensor) {
    if (!plain || !tensor.defined()) {
      return;
    }
    any = true;
    StorageImpl* storage = plainStorage(*tensor.unsafeGetTensorImpl());
    if (storage == nullptr) {
      plain = false;
    } else if (allocatorKind(*storage) == MemoryKind::Cached) {
      plain = accept(addressOf(*storage));
    } else {
      plain = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    }
  });
  return plain && any;
}

void addDevicesOf(ArrayRef<const IValue> inputs, Devices& devices) {
  forEachTensor(inputs, [&](const at::Tensor& tensor) {
    StorageImpl* storage = plainStorage(*tensor.unsafeGetTensorImpl());
    if (storage == nullptr || !storage->device().is_cuda()) {
      return;
    }
    const DeviceIndex device = storage->device().index();
    if (std::find(devices.begin(), devices.end(), device) == devices.end()) {
      devices.push_back(device);
    }
  });
}

void describeLaunch(
    std::string_view name,
    std::string_view overload,
    ArrayRef<const IValue> inputs,
    function_ref<bool(size_t)> is_out,
    Launch& launch) {
  launch.kind = kindOf(name);
  const bool is_aten = launch.kind == Launch::Kind::AtenOp;
  launch.arguments.reserve(prefetchLists(inputs));
  for (size_t position = 0; position < inputs.size(); ++position) {
    if (!inputs[position].isTensor() && !inputs[position].isList()) {
      continue;
    }
    const size_t first = launch.arguments.size();
    forEachTensor(inputs.slice(position, 1), [&](const at::Tensor& tensor) {
      appendTensor(tensor, launch.arguments);
      // A subclass can launch any kernel, on tensors that we cannot see.
      if (dispatchesToPython(*tensor.unsafeGetTensorImpl())) {
        launch.kind = Launch::Kind::NoOp;
      }
    });
    // An op can grow an empty output inside the storage that it has. Only a
    // stale slot can point at any other empty tensor.
    const auto is_idle = [&](const TensorArgument& argument) {
      return is_aten && argument.unread && !is_out(position);
    };
    auto& arguments = launch.arguments;
    for (size_t i = first; i < arguments.size(); ++i) {
      if (is_idle(arguments[i])) {
        launch.idle_storages.push_back(arguments[i].storage.address);
      }
    }
    arguments.erase(
        std::remove_if(arguments.begin() + first, arguments.end(), is_idle),
        arguments.end());
    if (!is_aten || first == arguments.size()) {
      continue;
    }
    const bool unread = isUnread(name, overload, inputs, position);
    const bool written = isOverwritten(name, overload, position, inputs.size());
    for (size_t i = first; i < arguments.size(); ++i) {
      arguments[i].unread = arguments[i].unread || unread;
      arguments[i].overwritten = written;
    }
  }
}

std::optional<bool> trainingFlagOf(
    std::string_view op,
    ArrayRef<const IValue> inputs) {
  const auto flag_at = [&](size_t index) {
    return index < inputs.size() && inputs[index].isBool()
        ? std::optional(inputs[index].toBool())
        : std::nullopt;
  };
  if (op == "aten::batch_norm" || op == "aten::instance_norm") {
    const bool has_statistics = inputs.size() > 3 && inputs[3].isTensor() &&
        inputs[3].toTensor().defined();
    return has_statistics ? flag_at(5) : std::nullopt;
  }
  if (op == "aten::rrelu" || op == "aten::rrelu_") {
    return flag_at(3);
  }
  const auto* rate =
      std::find_if(inputs.begin(), inputs.end(), [](auto& input) {
        return input.isDouble();
      });
  if (rate == inputs.end() || rate->toDouble() == 0) {
    return std::nullopt;
  }
  // It has no flag. Its callers pass a rate of 0 instead.
  if (op == "aten::scaled_dot_product_attention") {
    return true;
  }
  const bool drops = op.find("dropout") != op.npos || op == "aten::lstm" ||
      op == "aten::gru" || op == "aten::rnn_tanh" || op == "aten::rnn_relu";
  return drops ? flag_at(rate - inputs.begin() + 1) : std::nullopt;
}

void inheritUnread(const Launch& caller, Launch& launch) {
  for (const TensorArgument& unread : caller.arguments) {
    const auto is_same = [&](const TensorArgument& other) {
      return other.data == unread.data && other.shape == unread.shape;
    };
    const auto is_read = [&](const TensorArgument& other) {
      return is_same(other) && !other.unread;
    };
    if (unread.unread &&
        std::none_of(
            caller.arguments.begin(), caller.arguments.end(), is_read)) {
      for (TensorArgument& argument : launch.arguments) {
        argument.unread = argument.unread || is_same(argument);
      }
    }
  }
}

void appendResults(
    ArrayRef<IValue> outputs,
    const Launch& launch,
    Arguments& out) {
  forEachTensor(outputs, [&](const at::Tensor& tensor) {
    StorageImpl* storage = plainStorage(*tensor.unsafeGetTensorImpl());
    if (storage != nullptr && !wasPassed(addressOf(*storage), launch)) {
      appendTensor(tensor, out);
    }
  });
}

void appendForeignBirths(
    ArrayRef<IValue> outputs,
    const Launch& launch,
    Arguments& out) {
  forEachTensor(outputs, [&](const at::Tensor& tensor) {
    StorageImpl* storage = plainStorage(*tensor.unsafeGetTensorImpl());
    if (storage == nullptr) {
      return;
    }
    const MemoryKind memory = allocatorKind(*storage);
    if ((memory != MemoryKind::Pinned && memory != MemoryKind::Pluggable) ||
        tensor.numel() == 0) {
      return;
    }
    if (!wasPassed(addressOf(*storage), launch)) {
      appendTensor(tensor, out);
    }
  });
}

} // namespace c10::cuda::liveness
