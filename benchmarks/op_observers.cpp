// Ways to follow ops. Those that do nothing are the floor under any checker
// that uses them. The last one feeds the real checker from a dispatch key.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

namespace {

// As in measure_gpu.py.
enum class Way : int { Callback, BoxedCallback, Key, KeyToChecker };

constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
std::atomic<int64_t> ops_seen{0};
std::optional<at::StepCallbacks> checker;

void countOp() {
  ops_seen.store(
      ops_seen.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

std::unique_ptr<at::ObserverContext> onStart(const at::RecordFunction& /*op*/) {
  countOp();
  return nullptr;
}

void onEnd(const at::RecordFunction& /*op*/, at::ObserverContext* /*state*/) {}

void passOn(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet keys,
    torch::jit::Stack* stack) {
  countOp();
  if (!checker) {
    return op.redispatchBoxed(keys.remove(kKey), stack);
  }
  at::RecordFunction range{at::StepCallbacks(*checker)};
  range.before(
      std::cref(op.schema()),
      c10::ArrayRef<const c10::IValue>(stack->data(), stack->size()));
  op.redispatchBoxed(keys.remove(kKey), stack);
  range.setOutputs(*stack);
}

bool neverLaunches(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias != nullptr && !alias->isWrite()) ||
      schema.name().rfind("aten::empty", 0) == 0 ||
      schema.name() == "aten::_unsafe_view" ||
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

void registerKey() {
  const auto library = [](const char* space) {
    // Leaked, so that the kernels stay.
    return new torch::Library(
        torch::Library::IMPL, space, kKey, __FILE__, __LINE__);
  };
  library("_")->fallback(torch::CppFunction::makeFromBoxedFunction<&passOn>());
  torch::Library* aten = library("aten");
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" && neverLaunches(*op)) {
      aten->impl(toString(name).c_str(), torch::CppFunction::makeFallthrough());
    }
  }
}

} // namespace

extern "C" C10_EXPORT void add_observer(Way way) {
  if (way == Way::KeyToChecker) {
    // Takes the open capture's callback out of the dispatcher's hands.
    checker = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    at::enableRecordFunction(false);
  }
  if (way >= Way::Key) {
    [[maybe_unused]] static const bool once = (registerKey(), true);
    c10::impl::tls_set_dispatch_key_included(kKey, true);
    return;
  }
  handle = at::addGlobalCallback(
      at::RecordFunctionCallback(onStart, onEnd)
          .needsInputs(way == Way::BoxedCallback)
          .needsOutputs(way == Way::BoxedCallback)
          .scopes({at::RecordScope::FUNCTION}));
}

// Returns how many ops it saw.
extern "C" C10_EXPORT int remove_observer() {
  checker.reset();
  at::enableRecordFunction(true);
  c10::impl::tls_set_dispatch_key_included(kKey, false);
  if (handle != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
  }
  return static_cast<int>(ops_seen.exchange(0));
}
