#pragma once

#include <ATen/cuda/liveness/record/Record.h>
#include <ATen/record_function.h>

// Reads what a RecordFunction shows of an op.
namespace c10::cuda::liveness {

TORCH_CUDA_CPP_API const OpType& typeOf(const at::RecordFunction& function);

// A boxed call reports its caller's whole stack, whose top belongs to the op.
inline ArrayRef<const IValue> inputsOf(const at::RecordFunction& function) {
  const auto all = function.inputs();
  return all.slice(all.size() - std::min(all.size(), function.num_inputs()));
}

inline ArrayRef<IValue> outputsOf(const at::RecordFunction& function) {
  const ArrayRef<IValue> all = function.outputs();
  return all.size() <= 1
      ? all
      : all.slice(all.size() - std::min(all.size(), function.num_outputs()));
}

TORCH_CUDA_CPP_API MemoryKind allocatorOf(StorageImpl& storage);

// The pool that the pinned allocator took this memory from, or the default one
// for any other. No op shows the birth of Inductor's staging buffers.
PoolId pinnedPoolOf(StorageImpl& storage);

// False while a subclass has handed the op back to the ordinary kernel.
TORCH_CUDA_CPP_API bool dispatchesToPython(const TensorImpl& tensor);

// Visits the tensor if it has memory of its own, or the parts of a sparse one.
TORCH_CUDA_CPP_API void forEachPart(
    const at::TensorBase& tensor,
    function_ref<void(const TensorImpl&)> visit);

// Describes such a part, and keeps its layout in the record.
Operand describeOperand(const TensorImpl& part, Record& record);

} // namespace c10::cuda::liveness
