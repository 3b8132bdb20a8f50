#include <ATen/cuda/liveness/stepping/Stepper.h>

#include <ATen/Context.h>
#include <ATen/cuda/liveness/GraphChecker.h>
#include <c10/cuda/liveness/Stacks.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kFault{
    kCudaFault,
    "fault",
    "",
    "Print the graph's inputs before each replay, such as indices, lengths and "
    "padding, or call check_results(). The CUDA context may now be unusable."};
constexpr std::string_view kUnstepped = "unstepped";
constexpr size_t kMostTensors = 8;

// Our waits must not invalidate another thread's capture. The runtime's guards
// would abort once a fault has ended the context.
class OwnCalls {
 public:
  explicit OwnCalls(CUcontext context)
      : has_pushed_(AT_DRIVER(cuCtxPushCurrent_v2, context) == CUDA_SUCCESS) {
    AT_DRIVER(cuThreadExchangeStreamCaptureMode, &mode_);
  }
  C10_DISABLE_COPY_AND_ASSIGN(OwnCalls);
  ~OwnCalls() {
    AT_DRIVER(cuThreadExchangeStreamCaptureMode, &mode_);
    if (CUcontext popped = nullptr; has_pushed_) {
      AT_DRIVER(cuCtxPopCurrent_v2, &popped);
    }
  }

 private:
  const bool has_pushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

struct StepObserver final : OpObserver {
  void onOp(const OpStart& start, Capture& /*capture*/) override {
    noteBlankFill(start);
    noteSequence(start);
  }

  // Deterministic mode fills new memory with NaN, right after it is allocated.
  void noteBlankFill(const OpStart& start) {
    static thread_local bool has_allocated = false;
    if (start.type.role == OpType::Role::Idle) {
      return;
    }
    const bool allocates = start.type.role == OpType::Role::Allocates ||
        start.type.name == "aten::resize_";
    if (std::exchange(has_allocated, allocates) && !start.is_outermost &&
        start.type.name == "aten::fill_" &&
        at::globalContext().deterministicAlgorithms() &&
        at::globalContext().deterministicFillUninitializedMemory()) {
      const std::lock_guard lock(mutex);
      sights.blank_fills.insert(start.index);
    }
  }

  // Of the ops that share a sequence number, the last has made the node.
  void noteSequence(const OpStart& start) {
    const at::RecordFunction& function = start.function;
    if (function.seqNr() < 0) {
      return;
    }
    const bool is_node = function.scope() == at::RecordScope::BACKWARD_FUNCTION;
    const Trace trace = is_node ? Trace() : captureTrace(/*with_cpp=*/false);
    const std::pair key(
        is_node ? function.forwardThreadId() : function.threadId(),
        function.seqNr());
    const std::lock_guard lock(mutex);
    if (trace.python) {
      by_number[key] = trace;
    } else if (is_node && by_number.count(key) != 0) {
      sights.forwards[start.index] = by_number[key];
    }
  }

  void onNodesRead(const Record& record) override {
    pieces.reset();
    try {
      pieces = std::make_unique<Pieces>(record);
    } catch (const std::invalid_argument& error) {
      obstacle = error.what();
    }
  }

  std::mutex mutex;
  std::map<std::pair<uint64_t, int64_t>, Trace> by_number;
  Sights sights;
  std::unique_ptr<Pieces> pieces;
  std::string obstacle = "nodes that could not be read";
};

std::string describe(
    ArrayRef<View> views,
    const std::map<Address, std::string>& names) {
  std::vector<std::string> parts;
  for (const View& view :
       views.slice(0, std::min(views.size(), kMostTensors))) {
    const auto named = names.find(view.data);
    parts.push_back(
        str(view.argument,
            view.argument.empty() ? "" : "=",
            named != names.end() ? str("`", named->second, "` ") : "",
            view.is_typed
                ? str(getDtypeNames(view.dtype).first, IntArrayRef(view.sizes))
                : str(view.sizes[0], " bytes")));
  }
  return Join(", ", parts) + (views.size() > kMostTensors ? ", ..." : "");
}

// The bindings' driver does the search.
struct NanCheck final : Check {
  explicit NanCheck(const CapturedGraph& graph) {
    if (typeid(graph.handler) == typeid(Handler)) {
      noteGap(kUnstepped, "the NaNs of a graph that C++ has captured");
    }
  }
  bool isNeeded() const override {
    return false;
  }
};

const bool kNanCheck = registerCheck(
    {"first-nan", "Change", "nan", 900, makeCheck<NanCheck>, nullptr, "step"});
const bool kStepCheck = registerCheck(
    {kCudaFault,
     "Change",
     "step",
     910,
     makeCheck<Stepper>,
     makeObserver<StepObserver>});

} // namespace

Stepper::Stepper(const CapturedGraph& graph)
    : checker_(graph.checker), device_(graph.stream.device_index()) {
  auto& seen = *static_cast<StepObserver*>(graph.observer);
  for (const auto& observer : graph.handler.observers) {
    if (auto* spotter = dynamic_cast<TensorSpotter*>(observer.get())) {
      seen.sights.tensors = spotter->takeTensors();
    }
  }
  AT_DRIVER(cuCtxGetCurrent, &context_);
  whole_step_.push_back({{0, 1}});
  whole_step_[0].place = useBy(graph.record, kNone, kNone);
  if (!seen.pieces) {
    runWhole(seen.obstacle);
    return;
  }
  steps_ = planSteps(graph, seen.sights);
  is_whole_ = steps_.empty() && !graph.record.handles.empty();
  pieces_ = std::move(seen.pieces);
}

Stepper::~Stepper() {
  if (inForkedChild()) {
    std::ignore = pieces_.release();
    return;
  }
  const OwnCalls calls(context_);
  pieces_.reset();
  if (empty_ != nullptr) {
    AT_DRIVER(cuGraphExecDestroy, empty_);
  }
}

void Stepper::noteGap(std::string_view cause, std::string what, Index step) {
  checker_.coverage().note(
      {cause,
       std::move(what),
       step != kNone ? steps()[step].place.trace : Trace()});
}

void Stepper::runWhole(const std::string& reason) {
  is_whole_ = true;
  noteGap(
      kUnstepped,
      str("the steps of a graph with ", reason, ", so it runs in one piece"));
}

void Stepper::start(CUgraphExec graph) {
  const OwnCalls calls(context_);
  CUstream stream = getCurrentCUDAStream(device_).stream();
  empty_ = empty_ != nullptr ? empty_ : makeEmptyGraph();
  TORCH_CHECK(empty_ != nullptr, "CUDA refused to begin a stepped replay.");
  // Our copies would lack a change that was made through it.
  for (const CoverageGap& gap : checker_.coverage().gaps()) {
    if (!is_whole_ && gap.cause == "raw-handle") {
      runWhole("a raw handle in use");
    }
  }
  try {
    if (!is_whole_) {
      return pieces_->start(stream);
    }
  } catch (const std::invalid_argument& error) {
    runWhole(error.what());
  }
  pieces_ = std::make_unique<Pieces>(graph);
  pieces_->start(stream);
}

// An empty graph takes the place of the program's in its launch.
void Stepper::runReplay(CUgraphExec& executable, function_ref<void()> launch) {
  const std::lock_guard lock(mutex_);
  finish(replay_);
  start(executable);
  {
    const auto restore = make_scope_exit(
        [&, own = std::exchange(executable, empty_)] { executable = own; });
    launch();
  }
  const Replay replay = ++replay_;
  next_ = 0;
  has_lost_order_ = false;
  checker_.warnOfGaps();
  const OwnCalls calls(context_);
  try {
    if (driver_ && driver_->drive(replay)) {
      return;
    }
  } catch (const std::exception&) {
    finish(replay);
    throw;
  }
  finish(replay);
}

bool Stepper::isAt(Replay replay, Index step) {
  const std::lock_guard lock(mutex_);
  const auto& all = steps();
  return replay == replay_ && next_ == step && !pieces_->hasGivenUp() &&
      pieces_->reached() == (step == 0 ? 0 : all[step - 1].pieces.end);
}

void Stepper::runUpTo(Replay replay, Index end) {
  const std::lock_guard lock(mutex_);
  if (replay != replay_ || next_ >= steps().size()) {
    return;
  }
  // The program has run since the last step, and may have freed an input.
  if (checker_.inputs().watched.hasNewDeaths()) {
    const Index next = std::exchange(next_, kNone);
    checker_.beforeReplay();
    next_ = replay == replay_ ? next : next_;
  }
  Index slow = kNone;
  const auto note_order = [&](Index step) {
    if (!isAt(replay, next_) && !std::exchange(has_lost_order_, true)) {
      slow = step;
    }
  };
  try {
    const OwnCalls calls(context_);
    pieces_->waitForStream();
    note_order(next_);
    while (replay == replay_ && next_ < std::min(end, endOf(steps()))) {
      const Range range = steps()[next_].pieces;
      for (Index piece = range.begin; piece < range.end; ++piece) {
        pieces_->run(piece);
      }
      note_order(next_++);
    }
  } catch (const Pieces::Fault& fault) {
    next_ = kNone;
    report(fault);
  }
  if (slow < steps().size()) {
    noteGap(
        "ran-together",
        "the steps that ran beside or after one that did not end alone",
        slow);
    checker_.warnOfGaps();
  }
}

void Stepper::report(const Pieces::Fault& fault) {
  const std::string error = str("CUDA error: ", describe(fault.result));
  TORCH_CHECK(
      fault.piece != kNone,
      error,
      ". It came from other work on the stream, and not from this replay.");
  const Record& record = checker_.record();
  const ReplayStep& step =
      *std::partition_point(steps().begin(), steps().end(), [&](auto& it) {
        return it.pieces.end <= fault.piece;
      });
  Use use = step.place;
  for (const Index node : step.nodes) {
    if (record.nodes[node].handle == record.handles[fault.piece]) {
      use.kernel = record.nodes[node].kernel;
    }
  }
  const auto names =
      driver_ ? driver_->names() : std::map<Address, std::string>();
  std::string problem =
      str(step.backward.empty() ? "" : str("in ", step.backward, " "),
          fault.has_company ? "or a step that ran beside it " : "",
          "failed with ",
          error);
  if (!step.inputs.empty()) {
    problem += ". Its inputs are " + describe(step.inputs, names);
  }
  if (!step.outputs.empty()) {
    problem += step.inputs.empty() ? ". Its tensors are " : ". It writes ";
    problem += describe(step.outputs, names);
  }
  std::string name(step.nodes.empty() ? "The graph" : use.op);
  if (name.empty()) {
    const bool is_plain = !use.kernel.empty() && use.kernel.rfind("_Z", 0) != 0;
    name = is_plain ? use.kernel : "A node outside any op";
  }
  checker_.handler().report(
      {findingAbout(kFault, fault.piece, std::move(name), problem, use)},
      checker_.info(),
      Action::Raise);
  TORCH_CHECK(false, error);
}

} // namespace c10::cuda::liveness
