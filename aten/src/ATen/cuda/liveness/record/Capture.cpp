#include <ATen/cuda/liveness/record/Capture.h>

#include <ATen/cuda/liveness/record/Arguments.h>
#include <ATen/cuda/liveness/record/NodeReader.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/Stacks.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

struct OpenCaptures {
  SmallVector<std::shared_ptr<Capture>, 2> all;
};

std::atomic<bool> any_is_detailed{false};
// How many ops the thread is running, and where it last ran one of a capture.
thread_local int op_depth = 0;
thread_local std::optional<CUDAStream> last_capturing_stream;

// A collective launches on a stream of its own, and joins it only later.
bool isCollective(const OpType& type) {
  return type.name.compare(0, 6, "c10d::") == 0;
}

bool isWorthLogging(const at::RecordFunction& function, const OpType& type) {
  if (type.role != OpType::Role::Allocates) {
    return type.role == OpType::Role::MayLaunch ||
        (type.role == OpType::Role::IdleUnlessDetailed && any_is_detailed);
  }
  // The table hears of the caching allocator's births. One on another stream
  // may reuse what a kernel outside any op was just given.
  const auto inputs = inputsOf(function);
  const auto pins = [](auto& input) {
    return input.isBool() && input.toBool();
  };
  const auto last = last_capturing_stream;
  return !hasCachingAllocator() || !last ||
      *last != getCurrentCUDAStream(last->device_index()) ||
      std::any_of(inputs.begin(), inputs.end(), pins);
}

// A capture can fork to another GPU, where an op runs beside its tensors.
SmallVector<DeviceIndex, 2> devicesOf(
    const at::RecordFunction& function,
    DeviceIndex first) {
  static const bool several_gpus = device_count() > 1;
  SmallVector<DeviceIndex, 2> devices{first};
  if (!several_gpus || function.scope() != at::RecordScope::FUNCTION) {
    return devices;
  }
  for (const IValue& input : inputsOf(function)) {
    for (const IValue& item :
         input.isList() ? input.toListRef() : ArrayRef(input)) {
      if (item.isTensor() && item.toTensor().is_cuda() &&
          std::count(
              devices.begin(), devices.end(), item.toTensor().get_device()) ==
              0) {
        devices.push_back(item.toTensor().get_device());
      }
    }
  }
  return devices;
}

} // namespace

struct RunningOp : at::ObserverContext {
  std::shared_ptr<Capture> capture;
  const OpType* type = nullptr;
  Index index = kNone;
  // The capturing streams that it may launch on, one for each GPU.
  SmallVector<CUstream, 1> streams;
};

struct OpCallback {
  using Captures = decltype(OpenCaptures::all);

  // An unknown capture on one of its threads may be a conditional node's body.
  static bool mayInclude(Capture& capture, uint64_t id, const Captures& all) {
    const auto is_it = [&](const auto& each) { return each->id_ == id; };
    return id == capture.id_ ||
        (std::none_of(all.begin(), all.end(), is_it) &&
         capture.log.mayIncludeThisThread());
  }

  // Returns the op's entry, which has no type unless it was logged.
  static Op log(
      const at::RecordFunction& function,
      Capture& capture,
      const Captures& all,
      RunningOp& op) {
    bool is_capturing = false;
    for (const DeviceIndex device :
         devicesOf(function, capture.origin.device_index())) {
      const CUDAStream stream = getCurrentCUDAStream(device);
      const auto info = captureInfo(stream.stream());
      is_capturing = is_capturing || info;
      if (info && mayInclude(capture, info->id, all)) {
        last_capturing_stream = stream;
        op.streams.push_back(stream.stream());
        capture.log.mark(stream.stream(), *info);
        if (isCollective(*op.type) && info->id == capture.id_) {
          capture.log.markWholeGraph(info->graph);
        }
      }
    }
    if (op.streams.empty() && capture.log.isOnFirstThread()) {
      if (const auto info = capture.info()) {
        capture.log.mark(capture.origin.stream(), *info);
      } else if (!capture.has_read_nodes_) {
        // It has failed, and its graph may never tell us.
        capture.close();
      }
    }
    const bool is_beside = capture.record_->is_detailed && !is_capturing &&
        op.type->kind == OpKind::Aten && capture.log.mayIncludeThisThread();
    if (op.streams.empty() && !is_beside) {
      return {};
    }
    auto [index, entry] = capture.log.beginOp(function, *op.type, !is_beside);
    op.index = index;
    return entry;
  }

  static std::unique_ptr<at::ObserverContext> onStart(
      const at::RecordFunction& function) try {
    const bool is_outermost = op_depth++ == 0;
    if (inForkedChild()) {
      return nullptr;
    }
    const OpType& type = typeOf(function);
    const bool logs = isWorthLogging(function, type);
    if (!logs && !is_outermost && !any_is_detailed) {
      return nullptr;
    }
    auto op = logs ? std::make_unique<RunningOp>() : nullptr;
    const Captures all = Locked<OpenCaptures>()->all;
    for (const auto& capture : all) {
      const bool is_whole = capture->coverage_->attempt("an op", [&] {
        Op entry;
        if (op && !op->capture) {
          op->type = &type;
          entry = log(function, *capture, all, *op);
          op->capture = entry.type != nullptr ? capture : nullptr;
        }
        if (is_outermost || capture->record_->is_detailed) {
          const OpStart start{
              function,
              type,
              is_outermost,
              entry.type != nullptr ? &entry : nullptr,
              entry.type != nullptr ? op->index : kNone};
          for (const auto& observer : capture->observers_) {
            observer->onOp(start, *capture);
          }
        }
      });
      // A log with a hole in it is worth nothing.
      if (!is_whole) {
        capture->close();
      }
    }
    return op && op->capture ? std::move(op) : nullptr;
  } catch (const std::bad_alloc&) {
    ++AllocationTable::global().losses();
    return nullptr;
  }

  static void onEnd(
      const at::RecordFunction& function,
      at::ObserverContext* context) {
    op_depth = std::max(op_depth - 1, 0);
    if (context == nullptr || inForkedChild()) {
      return;
    }
    const auto& op = *static_cast<RunningOp*>(context);
    Capture& capture = *op.capture;
    const bool is_whole = capture.coverage_->attempt("an op", [&] {
      for (CUstream stream : op.streams) {
        if (const auto info = captureInfo(stream)) {
          capture.log.mark(stream, *info);
          if (isCollective(*op.type) && info->id == capture.id_) {
            capture.log.markWholeGraph(info->graph);
          }
        }
      }
      capture.log.endOp(function, op.index);
    });
    if (!is_whole) {
      capture.close();
    }
  }

  // Global, as any thread can launch on a capturing stream.
  static void set(at::CallbackHandle& handle, at::RecordScope scope, bool on) {
    if (on && handle == at::INVALID_CALLBACK_HANDLE) {
      const bool has_tensors = scope == at::RecordScope::FUNCTION;
      handle = at::addGlobalCallback(
          at::RecordFunctionCallback(onStart, onEnd)
              .needsInputs(has_tensors)
              .needsOutputs(has_tensors)
              .scopes({scope}));
    } else if (!on && handle != at::INVALID_CALLBACK_HANDLE) {
      at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
    }
  }

  static void changeCaptures(function_ref<void(Captures&)> change) {
    static std::mutex mutex;
    static at::CallbackHandle on_ops = at::INVALID_CALLBACK_HANDLE;
    static at::CallbackHandle on_autograd_nodes = at::INVALID_CALLBACK_HANDLE;
    const std::lock_guard lock(mutex);
    bool any = false;
    {
      const Locked<OpenCaptures> open;
      change(open->all);
      any = !open->all.empty();
      any_is_detailed =
          std::any_of(open->all.begin(), open->all.end(), [](auto& it) {
            return it->record_->is_detailed;
          });
    }
    set(on_ops, at::RecordScope::FUNCTION, any);
    set(on_autograd_nodes, at::RecordScope::BACKWARD_FUNCTION, any_is_detailed);
  }
};

Capture::Capture(uint64_t id, std::shared_ptr<Record> record)
    : log(*record,
          id,
          [this] {
            for (const auto& observer : observers_) {
              observer->onNewInput();
            }
          }),
      id_(id),
      record_(std::move(record)) {}

std::shared_ptr<Capture> Capture::open(
    uint64_t id,
    const std::shared_ptr<Record>& record,
    std::shared_ptr<Coverage> coverage,
    std::vector<std::shared_ptr<OpObserver>> observers) {
  auto capture = std::make_shared<Capture>(id, record);
  capture->coverage_ = std::move(coverage);
  capture->observers_ = std::move(observers);
  record->streams = {capture->origin.stream()};
  record->opened = AllocationTable::global().openCapture(
      record->is_detailed ? std::nullopt : std::optional(record->pool));
  auto give_up = make_scope_exit([&] { capture->close(); });
  for (const auto& observer : capture->observers_) {
    observer->onOpen(capture);
  }
  OpCallback::changeCaptures([&](auto& all) { all.push_back(capture); });
  give_up.release();
  return capture;
}

std::optional<CaptureInfo> Capture::info() const {
  auto info = captureInfo(origin.stream());
  return info && info->id == id_ ? std::move(info) : std::nullopt;
}

bool Capture::markCurrentStream() {
  CUstream stream = getCurrentCUDAStream(origin.device_index()).stream();
  const auto info = captureInfo(stream);
  return info && info->id == id_ && log.mark(stream, *info);
}

void Capture::readNodes(CUgraph graph) {
  // The log may be only half written.
  if (is_closed_) {
    return;
  }
  has_read_nodes_ = false;
  const Trace here = captureTrace(/*with_cpp=*/false);
  std::vector<CoverageGap> gaps;
  log.read([&](ArrayRef<Mark> marks, Tick listed_at) {
    const Tick now = AllocationTable::global().now();
    const Mark last{{}, kNone, listed_at, listed_at, now, false, here};
    gaps = liveness::readNodes(graph, marks, last, *record_);
  });
  // Not under the log's lock, since this takes the GIL.
  for (CoverageGap& gap : gaps) {
    coverage_->note(std::move(gap));
  }
  has_read_nodes_ = true;
  for (const auto& observer : observers_) {
    coverage_->attempt(
        "what a further check needs", [&] { observer->onNodesRead(*record_); });
  }
}

// The caller's reference keeps the capture from dying under a lock.
void Capture::close() {
  if (is_closed_.exchange(true)) {
    return;
  }
  log.close();
  OpCallback::changeCaptures([&](auto& all) {
    const auto is_it = [&](const auto& each) { return each.get() == this; };
    all.erase(std::remove_if(all.begin(), all.end(), is_it), all.end());
  });
  AllocationTable::global().closeCapture(record_->opened);
}

} // namespace c10::cuda::liveness
