#include <ATen/cuda/liveness/capture/OpObserver.h>

#include <ATen/core/function_schema.h>
#include <ATen/cuda/liveness/Spellings.h>
#include <ATen/cuda/liveness/capture/Arguments.h>
#include <ATen/cuda/liveness/capture/Capture.h>
#include <ATen/cuda/liveness/capture/UncapturedOp.h>
#include <ATen/record_function.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/Names.h>
#include <c10/cuda/liveness/StackStore.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

using Captures = SmallVector<std::shared_ptr<Capture>, 2>;
using Streams = SmallVector<CUstream, 1>;

struct OpenCaptures {
  Captures all;
};

std::atomic<bool> any_is_strict{false};

struct RunningOp : Op {
  // With the implicit one, make_unique() would first zero all the inline room.
  // NOLINTNEXTLINE(modernize-use-equals-default)
  RunningOp() {}

  // Holds `name`, unless that is ATen's.
  std::string other_name;
  std::shared_ptr<Capture> capture;
  // The capturing streams that it may launch on, one for each GPU.
  Streams streams;
  RunningOp* below = nullptr;
  // Its range was closed by another thread, which cannot unlink it.
  std::atomic<bool> abandoned{false};
};

// The thread's running ops, which this list owns. A plain pointer, since ops
// also run while a thread's objects are destroyed.
thread_local RunningOp* innermost = nullptr;

// Where this thread last ran an op of a capture.
thread_local std::optional<CUDAStream> last_capturing_stream;

bool isStillOnCapturingStream() {
  const auto stream = last_capturing_stream;
  return stream && *stream == getCurrentCUDAStream(stream->device_index());
}

struct Context : at::ObserverContext {
  RunningOp* op = nullptr;
  // In place of that, for an op that a strict capture did not capture.
  std::unique_ptr<UncapturedOp> uncaptured;
  std::shared_ptr<Capture> bypassed;
};

RunningOp* innermostIn(const Capture& capture) {
  while (innermost != nullptr && innermost->abandoned) {
    const std::unique_ptr<RunningOp> op(innermost);
    innermost = op->below;
  }
  return innermost != nullptr && innermost->capture.get() == &capture
      ? innermost
      : nullptr;
}

std::unique_ptr<RunningOp> unlink(RunningOp* op) {
  for (RunningOp** link = &innermost; *link != nullptr;
       link = &(*link)->below) {
    if (*link == op) {
      *link = op->below;
      return std::unique_ptr<RunningOp>(op);
    }
  }
  op->abandoned = true;
  return nullptr;
}

// A boxed call reports its caller's whole stack, whose top belongs to the op.
ArrayRef<IValue> outputsOf(const at::RecordFunction& function) {
  const ArrayRef<IValue> all = function.outputs();
  return all.size() <= 1
      ? all
      : all.slice(all.size() - std::min(all.size(), function.num_outputs()));
}

ArrayRef<const IValue> inputsOf(const at::RecordFunction& function) {
  const auto all = function.inputs();
  return all.slice(all.size() - std::min(all.size(), function.num_inputs()));
}

// Slow, since it copies the schema.
bool isOutArgument(const at::RecordFunction& function, size_t position) {
  const auto schema = function.operator_schema();
  return schema && position < schema->arguments().size() &&
      schema->arguments()[position].is_out();
}

// A collective launches on a stream of its own, and joins it only later.
bool isCollective(const Op& op) {
  return op.name.compare(0, 6, "c10d::") == 0;
}

template <typename Function>
auto overloadOf(const Function* function)
    -> decltype(function->overload_name()) {
  return function->overload_name();
}

// PyTorch 2.6 can only copy the name.
[[maybe_unused]] std::string overloadOf(const void* function) {
  auto name = static_cast<const at::RecordFunction*>(function)->operator_name();
  return name ? std::move(name->overload_name) : std::string();
}

void recordStart(
    Op& op,
    ArrayRef<const IValue> inputs,
    const Op* parent,
    Capture& capture) {
  capture.recorder()->startOp(op);
  const std::optional<bool> training = trainingFlagOf(op.name, inputs);
  if (training.has_value() || parent == nullptr ||
      parent->launch.kind != Launch::Kind::AtenOp) {
    const Trace trace = captureTrace(/*with_cpp=*/false);
    if (const auto handler = capture.handler()) {
      handler->onOp(trace, training);
    }
    // Any other op may run Python before it launches.
    if (op.launch.kind == Launch::Kind::AtenOp) {
      op.python_trace = trace;
    }
  }
}

std::unique_ptr<Context> enter(
    const at::RecordFunction& function,
    const AtenOp* aten_op,
    std::shared_ptr<Capture> capture,
    Streams streams,
    const Op* parent) {
  auto context = std::make_unique<Context>();
  auto op = std::make_unique<RunningOp>();
  if (aten_op != nullptr) {
    op->name = aten_op->name;
  } else {
    op->name = op->other_name = function.name();
  }
  op->streams = std::move(streams);
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    op->in_backward = true;
    op->stores_gradient = op->name == spelling::kAccumulateGrad;
  } else {
    op->in_backward = parent != nullptr && parent->in_backward;
    op->stores_gradient = parent != nullptr && parent->stores_gradient;
    op->deferred =
        aten_op != nullptr && capture->canDefer(*aten_op, inputsOf(function));
    if (op->deferred) {
      op->launch.kind = Launch::Kind::AtenOp;
    } else {
      describeLaunch(
          op->name,
          overloadOf(&function),
          inputsOf(function),
          [&](size_t position) { return isOutArgument(function, position); },
          op->launch);
      if (parent != nullptr) {
        inheritUnread(parent->launch, op->launch);
      }
    }
  }
  const bool is_operator = op->launch.kind != Launch::Kind::NoOp;
  op->in_operator = is_operator || (parent != nullptr && parent->in_operator);
  if (is_operator) {
    capture->transcript().describe(op->name, inputsOf(function), op->values);
  }
  if (isCollective(*op)) {
    capture->observeAll(nullptr);
  }
  if (capture->recorder() && function.scope() == at::RecordScope::FUNCTION) {
    recordStart(*op, inputsOf(function), parent, *capture);
  }
  op->capture = std::move(capture);
  op->below = innermost;
  innermost = context->op = op.release();
  return context;
}

Captures openCaptures() {
  return Locked<OpenCaptures>()->all;
}

// To tell whether an unknown capture is a part of it, a Capture reads its
// graph, which is not safe for a thread that works for another.
bool includes(Capture& capture, const CaptureInfo& info) {
  if (info.id == capture.id()) {
    return true;
  }
  const Captures all = openCaptures();
  const auto is_it = [&](auto& other) { return other->id() == info.id; };
  return std::none_of(all.begin(), all.end(), is_it) && capture.hasBody(info);
}

// An operator's own forks are left to it, which has their tensors.
bool isOutsideOperators(const Op* innermost_op) {
  return innermost_op == nullptr || !innermost_op->in_operator;
}

// Returns the current streams that the op may launch on and the capture holds.
Streams observeCurrentStreams(
    const at::RecordFunction& function,
    Capture& capture,
    Op* parent) {
  // A capture can fork to another GPU, where an op runs beside its tensors.
  Devices devices{capture.device()};
  static const bool several_gpus = device_count() > 1;
  if (several_gpus && function.scope() == at::RecordScope::FUNCTION) {
    addDevicesOf(inputsOf(function), devices);
  }
  Streams streams;
  for (const DeviceIndex device : devices) {
    const auto stream = getCurrentCUDAStream(device);
    const auto info = captureInfo(stream.stream());
    if (info && includes(capture, *info)) {
      last_capturing_stream = stream;
      capture.observe(
          stream.stream(), *info, parent, isOutsideOperators(parent));
      streams.push_back(stream.stream());
    }
  }
  return streams;
}

// The table sees the caching allocator's births. Others show only in outputs.
bool mayAllocateUnseen(const at::RecordFunction& allocation) {
  const auto inputs = inputsOf(allocation);
  const auto is_pin_memory = [](auto& input) {
    return input.isBool() && input.toBool();
  };
  return !hasCachingAllocator() ||
      std::any_of(inputs.begin(), inputs.end(), is_pin_memory);
}

bool canSkip(const at::RecordFunction& function, OpRole role) {
  if (role != OpRole::OnlyAllocates) {
    return role == OpRole::NeverLaunches || role == OpRole::CallsAllocation ||
        (role == OpRole::MattersIfStrict && !any_is_strict);
  }
  // Strict mode must know which block a kernel outside any op was passed.
  return !(any_is_strict && isOutsideOperators(innermost)) &&
      !mayAllocateUnseen(function) && isStillOnCapturingStream();
}

std::unique_ptr<Context> enterUncaptured(
    const at::RecordFunction& function,
    const AtenOp& op,
    const std::shared_ptr<Capture>& capture) {
  // Other threads may well fill an input while this one captures.
  if (!capture->mayIncludeThisThread() ||
      captureInfo(getCurrentCUDAStream(capture->device()).stream())) {
    return nullptr;
  }
  auto context = std::make_unique<Context>();
  context->uncaptured = std::make_unique<UncapturedOp>(
      op.name,
      OperatorName(op.name, overloadOf(&function)),
      inputsOf(function),
      capture->collector().opened());
  context->bypassed = capture;
  return context;
}

std::unique_ptr<Context> beginOp(const at::RecordFunction& function) {
  const AtenOp* aten_op = findAtenOp(function);
  if (any_is_strict) {
    Recorder::noteOp(aten_op, function.scope());
  }
  if (aten_op != nullptr && canSkip(function, aten_op->role)) {
    return nullptr;
  }
  std::unique_ptr<Context> context;
  for (const auto& capture : openCaptures()) {
    capture->coverage().attempt("an op", [&] {
      RunningOp* parent = innermostIn(*capture);
      Streams streams = observeCurrentStreams(function, *capture, parent);
      if (!streams.empty()) {
        context = enter(function, aten_op, capture, std::move(streams), parent);
        return;
      }
      if (parent == nullptr) {
        capture->observeOrigin();
      }
      if (aten_op != nullptr && capture->recorder()) {
        context = enterUncaptured(function, *aten_op, capture);
      }
    });
    if (context) {
      break;
    }
  }
  return context;
}

void endOp(const at::RecordFunction& function, RunningOp& op) {
  Capture& capture = *op.capture;
  RunningOp* parent = innermostIn(capture);
  for (CUstream stream : op.streams) {
    if (const auto info = captureInfo(stream);
        info && includes(capture, *info)) {
      capture.observe(stream, *info, &op, isOutsideOperators(parent));
    }
  }
  if (isCollective(op)) {
    capture.observeAll(&op);
  }
  const bool launched = op.last_node != nullptr;
  if (parent != nullptr) {
    parent->launch.uploaded |= op.launch.uploaded;
    parent->callee_launched |= launched || op.callee_launched;
    parent->callee_read_number |= op.name == "aten::item";
  }
  const Launch::Kind kind = op.launch.kind;
  if (kind == Launch::Kind::NoOp) {
    return;
  }
  if (kind == Launch::Kind::AtenOp ? launched : op.added_opaque_node) {
    capture.transcript().addOp(
        op.other_name.empty() ? op.name : internName(op.name),
        op.values,
        outputsOf(function));
  }
  if (Recorder* recorder = capture.recorder()) {
    recorder->endOp(op, outputsOf(function));
  }
  if (kind != Launch::Kind::AtenOp || op.deferred) {
    return;
  }
  // set_() returns a storage that it was given, but not as a tensor.
  if (op.name != "aten::set_") {
    SmallVector<TensorArgument, 1> births;
    appendForeignBirths(outputsOf(function), op.launch, births);
    for (const TensorArgument& output : births) {
      capture.collector().bornInCapture(output);
    }
  }
  for (const TensorArgument& argument : op.launch.arguments) {
    if (argument.overwritten && argument.memory == MemoryKind::Pinned &&
        !launched) {
      capture.collector().filledOnHost(argument);
    }
  }
}

std::unique_ptr<at::ObserverContext> onStart(
    const at::RecordFunction& function) {
  try {
    return inForkedChild() ? nullptr : beginOp(function);
  } catch (const std::bad_alloc&) {
    ++AllocationTable::global().losses();
    return nullptr;
  }
}

void onEnd(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) {
    return;
  }
  const auto& ours = *static_cast<Context*>(context);
  if (ours.uncaptured) {
    ours.bypassed->coverage().attempt("an op", [&] {
      ours.bypassed->recorder()->addUncaptured(
          ours.uncaptured->finish(outputsOf(function)));
    });
    return;
  }
  const auto op = unlink(ours.op);
  if (op && !inForkedChild()) {
    op->capture->coverage().attempt("an op", [&] { endOp(function, *op); });
  }
}

// Global, as any thread can launch on a capturing stream.
void setCallback(
    at::CallbackHandle& handle,
    at::RecordScope scope,
    bool wanted) {
  if (wanted && handle == at::INVALID_CALLBACK_HANDLE) {
    const bool has_tensors = scope == at::RecordScope::FUNCTION;
    handle = at::addGlobalCallback(
        at::RecordFunctionCallback(onStart, onEnd)
            .needsInputs(has_tensors)
            .needsOutputs(has_tensors)
            .scopes({scope}));
  } else if (!wanted && handle != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
  }
}

void changeCaptures(function_ref<void(Captures&)> change) {
  static std::mutex callback_mutex;
  static at::CallbackHandle on_ops = at::INVALID_CALLBACK_HANDLE;
  static at::CallbackHandle on_autograd_nodes = at::INVALID_CALLBACK_HANDLE;
  const std::lock_guard lock(callback_mutex);
  change(Locked<OpenCaptures>()->all);
  const Captures all = openCaptures();
  setCallback(on_ops, at::RecordScope::FUNCTION, !all.empty());
  any_is_strict = std::any_of(all.begin(), all.end(), [](auto& capture) {
    return capture->recorder() != nullptr;
  });
  setCallback(
      on_autograd_nodes, at::RecordScope::BACKWARD_FUNCTION, any_is_strict);
}

} // namespace

void startObserving(std::shared_ptr<Capture> capture) {
  changeCaptures([&](Captures& all) { all.push_back(std::move(capture)); });
}

// The caller's reference keeps the capture from dying under the lock.
void stopObserving(const Capture& capture) {
  changeCaptures([&](Captures& all) {
    const auto is_it = [&](auto& other) { return other.get() == &capture; };
    all.erase(std::remove_if(all.begin(), all.end(), is_it), all.end());
  });
}

} // namespace c10::cuda::liveness
