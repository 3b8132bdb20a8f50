#include <ATen/cuda/liveness/record/Arguments.h>

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Names.h>

namespace c10::cuda::liveness {
namespace {

// A number that was staged on the host is as frozen as one passed by value.
constexpr int64_t kMostContents = 256;

OpType::Role roleOf(std::string_view name, const FunctionSchema& schema) {
  // These leave all their launches to the ops that they call.
  // clang-format off
  static const auto& callers = *new std::set<std::string_view>{
      "_batch_norm_impl_index", "_convolution", "_to_copy", "_unsafe_view",
      "clone", "conv2d", "convolution", "empty_like", "layer_norm", "linear",
      "matmul", "new_empty", "relu_", "result_type"};
  // clang-format on
  if (name == "empty" || name == "empty_strided") {
    return OpType::Role::Allocates;
  }
  if (name == "batch_norm" || name == "detach" || name == "dropout" ||
      name == "scaled_dot_product_attention") {
    return OpType::Role::IdleUnlessDetailed;
  }
  const auto& results = schema.returns();
  const AliasInfo* alias = results.empty() ? nullptr : results[0].alias_info();
  // pin_memory() may return its argument too, but we must see what it makes.
  const bool is_view = alias && !alias->isWrite() && name != "pin_memory";
  return is_view || callers.count(name) != 0 ? OpType::Role::Idle
                                             : OpType::Role::MayLaunch;
}

OpType describeType(const at::RecordFunction& function) {
  constexpr std::string_view kAten = "aten::";
  OpType type{internName(function.name())};
  type.schema = function.operator_schema();
  if (type.schema && type.name.substr(0, kAten.size()) == kAten) {
    type.kind = OpKind::Aten;
    type.role = roleOf(type.name.substr(kAten.size()), *type.schema);
  } else if (type.schema) {
    type.kind = OpKind::OtherOperator;
  }
  return type;
}

Allocator* pinnedAllocator() {
  static Allocator* const pinned =
      at::detail::getCUDAHooks().getPinnedMemoryAllocator();
  return pinned;
}

// The pinned allocator of 2.6 has no pools.
template <typename HostBlock>
auto poolOf(const HostBlock* block) -> decltype(block->owning_pool_) {
  return block->owning_pool_;
}
[[maybe_unused]] PoolId poolOf(const void* /*block*/) {
  return kDefaultPool;
}

} // namespace

PoolId pinnedPoolOf(StorageImpl& storage) {
  if (storage.allocator() != pinnedAllocator()) {
    return kDefaultPool;
  }
  static const DeleterFnPtr deleter =
      pinnedAllocator()->allocate(0).get_deleter();
  const auto* block = storage._mutable_data_ptr_no_checks()
                          .cast_context<at::HostBlock<CUDAStream>>(deleter);
  return block != nullptr ? poolOf(block) : kDefaultPool;
}

MemoryKind allocatorOf(StorageImpl& storage) {
  namespace allocator = CUDACachingAllocator;
  static const bool is_async = allocator::name() == "cudaMallocAsync";
  const DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (pointer.device().is_cpu()) {
    return storage.allocator() == pinnedAllocator() ? MemoryKind::Pinned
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

const OpType& typeOf(const at::RecordFunction& function) {
  struct Types {
    // An overload's name stays at one address while it is registered.
    ska::flat_hash_map<const char*, const OpType*> by_address;
    std::map<std::string, OpType> by_schema;
  };
  const char* name = function.name();
  if (const Locked<Types> types;
      const OpType* known = types->by_address[name]) {
    if (known->name == name) {
      return *known;
    }
  }
  OpType type = describeType(function);
  std::string key = type.schema ? c10::toString(*type.schema) : name;
  const Locked<Types> types;
  const auto entry = types->by_schema.emplace(std::move(key), std::move(type));
  return *(types->by_address[name] = &entry.first->second);
}

bool dispatchesToPython(const TensorImpl& tensor) {
  return tensor.is_python_dispatch() &&
      !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::Python);
}

void forEachPart(
    const at::TensorBase& tensor,
    function_ref<void(const TensorImpl&)> visit) {
  const TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl()) {
    const Device device = storage->_mutable_data_ptr_no_checks().device();
    if (addressOf(*storage) != 0 && (device.is_cuda() || device.is_cpu()) &&
        !dispatchesToPython(impl) && !impl.has_symbolic_sizes_strides()) {
      visit(impl);
    }
  } else if (!tensor.defined()) {
    return;
  } else if (auto* coo = dynamic_cast<const at::SparseTensorImpl*>(&impl)) {
    forEachPart(coo->indices(), visit);
    forEachPart(coo->values(), visit);
  } else if (auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(&impl)) {
    forEachPart(csr->compressed_indices(), visit);
    forEachPart(csr->plain_indices(), visit);
    forEachPart(csr->values(), visit);
  }
}

Operand describeOperand(const TensorImpl& part, Record& record) {
  StorageImpl& storage = *part.unsafe_storage().unsafeGetStorageImpl();
  Operand operand;
  operand.storage = addressOf(storage);
  operand.storage_size = storage.nbytes();
  operand.is_empty = part.numel() == 0;
  // An empty tensor's offset may lie beyond its storage.
  operand.data = operand.storage +
      (operand.is_empty ? 0 : part.storage_offset() * part.itemsize());
  operand.device = storage._mutable_data_ptr_no_checks().device();
  operand.dtype = typeMetaToScalarType(part.dtype());
  operand.memory = allocatorOf(storage);
  operand.owns_memory =
      operand.memory == MemoryKind::Cached || ownsMemory(storage);
  if (part.is_nested()) {
    return operand;
  }
  operand.layout.begin = endOf(record.numbers);
  for (const IntArrayRef numbers : {part.sizes(), part.strides()}) {
    record.numbers.insert(record.numbers.end(), numbers.begin(), numbers.end());
  }
  operand.layout.end = endOf(record.numbers);
  const size_t size = part.numel() * part.itemsize();
  if (operand.device.is_cpu() && part.numel() <= kMostContents &&
      part.is_contiguous() && operand.holds(operand.data + size - 1)) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* first = reinterpret_cast<void*>(operand.data);
    operand.contents = record.addBytes(first, size);
  }
  return operand;
}

} // namespace c10::cuda::liveness
