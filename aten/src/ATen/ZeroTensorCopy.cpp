#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/ZeroTensorCopy.h>

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#include <ATen/NativeFunctions.h>
#include <ATen/Operators.h>
#else
#include <ATen/ops/copy_native.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/zeros.h>
#endif

// See Note [Copying from a zero tensor]

namespace at::native {
namespace {

constexpr DispatchKeySet after_zero_tensor_keyset(
    DispatchKeySet::FULL_AFTER,
    DispatchKey::ZeroTensor);

// False for names, other layouts, quantization, subclasses, modes and
// transforms. A tracer among them must see the source being read.
bool is_plain_dense(DispatchKeySet keys) {
  return (keys & after_zero_tensor_keyset).highestFunctionalityKey() ==
      DispatchKey::Dense;
}

// Bit and sub-16-bit float types lack some casts or fills, and float8_e8m0fnu
// has no zero.
bool is_plain_dtype(ScalarType type) {
  return isIntegralType(type, /*includeBool=*/true) || isComplexType(type) ||
      (isFloatingType(type) && elementSize(type) > 1);
}

bool has_zero_kernel(const Tensor& self) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::zero_", "");
  return op.hasComputedKernelForDispatchKey(
      (self.key_set() & after_zero_tensor_keyset).highestPriorityTypeId());
}

// A clone keeps the source in a traced graph, which fresh zeros would not, and
// a contiguous one suits kernels that memcpy.
Tensor materialize(const Tensor& tensor) {
  return tensor._is_zerotensor() ? tensor.clone(MemoryFormat::Contiguous)
                                 : tensor;
}

Tensor& copy_zerotensor_(
    DispatchKeySet keys,
    Tensor& self,
    const Tensor& src,
    bool non_blocking) {
  TORCH_CHECK(
      !self._is_zerotensor(),
      "ZeroTensors are immutable. Please materialize the tensor using "
      "`.clone()`, if you want a mutable zero tensor.");
  keys = keys & after_zero_tensor_keyset;
  if (src._is_zerotensor() && is_plain_dense(keys) &&
      copy_is_zero_fill(self, src)) {
    return self.zero_();
  }
  return _ops::copy_::redispatch(keys, self, materialize(src), non_blocking);
}

// Functionalization turns copy_ into this. The boxed fallback would substitute
// fresh zeros.
Tensor copy_zerotensor(
    DispatchKeySet keys,
    const Tensor& self,
    const Tensor& src,
    bool non_blocking) {
  return _ops::copy::redispatch(
      keys & after_zero_tensor_keyset,
      materialize(self),
      materialize(src),
      non_blocking);
}

Tensor efficientzerotensor_default(
    SymIntArrayRef size,
    std::optional<ScalarType> dtype,
    std::optional<Layout> layout,
    std::optional<Device> device,
    std::optional<bool> pin_memory) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      layout_or_default(layout) == kStrided &&
          !isQIntType(dtype_or_default(dtype)),
      "_efficientzerotensor supports only strided, unquantized tensors. Use "
      "torch.zeros instead.");
  return at::zeros_symint(size, dtype, layout, device, pin_memory);
}

TORCH_LIBRARY_IMPL(aten, ZeroTensor, m) {
  m.impl("copy_", TORCH_FN(copy_zerotensor_));
  m.impl("copy", TORCH_FN(copy_zerotensor));
}

TORCH_LIBRARY_IMPL(aten, CompositeExplicitAutograd, m) {
  m.impl("_efficientzerotensor", TORCH_FN(efficientzerotensor_default));
}

} // namespace

bool copy_is_zero_fill(const Tensor& self, const Tensor& src) {
  const auto src_keys = src.key_set()
                            .remove(DispatchKey::Conjugate)
                            .remove(DispatchKey::Negative);
  if (!self.defined() || !is_plain_dense(self.key_set() | src_keys)) {
    return false;
  }
  // Copying out of a meta tensor raises, and a copy to the host is ordered on
  // the source's stream.
  if (src.is_meta() || (self.is_cpu() && !src.is_cpu())) {
    return false;
  }
  // Discarding an imaginary part warns.
  if (src.is_complex() && !self.is_complex()) {
    return false;
  }
  return is_plain_dtype(self.scalar_type()) &&
      is_plain_dtype(src.scalar_type()) &&
      is_expandable_to(src.sym_sizes(), self.sym_sizes()) &&
      has_internal_overlap(self) != MemOverlap::Yes && has_zero_kernel(self);
}

} // namespace at::native
