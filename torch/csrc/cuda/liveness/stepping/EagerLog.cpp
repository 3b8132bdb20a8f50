#include <torch/csrc/cuda/liveness/stepping/EagerLog.h>

#include <ATen/core/grad_mode.h>
#include <ATen/cuda/liveness/record/Arguments.h>
#include <ATen/cuda/liveness/stepping/Plan.h>
#include <c10/cuda/liveness/DeleterHook.h>

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

// A cache is an output of each op that writes a row of it.
constexpr size_t kLargestCopy = size_t{256} << 20;

struct OpenLog {
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  std::vector<EagerLog::Entry> entries;
};
std::atomic<bool> is_taken{false};
std::atomic<size_t> room_left{0};
thread_local bool is_in_op = false;

struct EagerOp : at::ObserverContext {
  std::string_view name;
  std::vector<at::Tensor> written;
};

void append(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  for (const c10::IValue& item :
       value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().defined()) {
      tensors.push_back(item.toTensor());
    }
  }
}

std::unique_ptr<at::ObserverContext> onEagerStart(
    const at::RecordFunction& call) {
  const OpType& type = typeOf(call);
  if (is_in_op || type.kind != OpKind::Aten ||
      type.role == OpType::Role::Idle || type.role == OpType::Role::Allocates) {
    return nullptr;
  }
  auto op = std::make_unique<EagerOp>();
  op->name = type.name;
  const auto inputs = inputsOf(call);
  for (size_t position = 0; position < inputs.size(); ++position) {
    std::vector<at::Tensor> tensors;
    append(inputs[position], tensors);
    for (const at::Tensor& tensor : tensors) {
      if (dispatchesToPython(*tensor.unsafeGetTensorImpl())) {
        return nullptr;
      }
      if (writesArgument(type, position)) {
        op->written.push_back(tensor);
      }
    }
  }
  is_in_op = true;
  return op;
}

at::Tensor copyOf(const at::Tensor& tensor) {
  const size_t size = tensor.nbytes();
  if (size > std::min(kLargestCopy, room_left.load()) ||
      captureInfo(c10::cuda::getCurrentCUDAStream().stream())) {
    return {};
  }
  try {
    const at::DisableRecordFunctionGuard unobserved;
    const at::NoGradGuard no_grad;
    at::Tensor copy = tensor.clone();
    // Inductor counts the tensors that stay in its pool.
    const BlockPtr segment = AllocationTable::global().segmentAt(
        addressOf(*copy.storage().unsafeGetStorageImpl()));
    room_left -= std::min(size, room_left.load());
    return segment && segment->pool != kDefaultPool ? at::Tensor() : copy;
  } catch (const c10::Error&) {
    return {};
  }
}

void onEagerEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  if (context == nullptr) {
    return;
  }
  is_in_op = false;
  auto& op = *static_cast<EagerOp*>(context);
  std::vector<at::Tensor> outputs;
  for (const c10::IValue& output : outputsOf(call)) {
    append(output, outputs);
  }
  outputs.insert(outputs.end(), op.written.begin(), op.written.end());
  EagerLog::Entry entry{op.name};
  std::set<const void*> seen;
  for (const at::Tensor& tensor : outputs) {
    if (tensor.is_cuda() && tensor.has_storage() && !tensor.is_nested() &&
        !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
        tensor.numel() != 0 && seen.insert(tensor.const_data_ptr()).second) {
      entry.shapes.push_back(tensor.sizes().vec());
      entry.copies.push_back(copyOf(tensor));
    }
  }
  if (!entry.shapes.empty()) {
    Locked<OpenLog>()->entries.push_back(std::move(entry));
  }
}

} // namespace

bool EagerLog::open(size_t room) {
  if (is_taken.exchange(true)) {
    return false;
  }
  room_left = room;
  const at::CallbackHandle callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(onEagerStart, onEagerEnd)
          .needsInputs(true)
          .needsOutputs(true)
          .scopes({at::RecordScope::FUNCTION}));
  Locked<OpenLog>()->callback = callback;
  return true;
}

std::vector<EagerLog::Entry> EagerLog::close() {
  const at::CallbackHandle callback = Locked<OpenLog>()->callback;
  at::removeCallback(callback);
  auto entries = std::exchange(Locked<OpenLog>()->entries, {});
  is_taken = false;
  return entries;
}

} // namespace torch::cuda::liveness
