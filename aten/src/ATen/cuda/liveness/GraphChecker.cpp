#include <ATen/cuda/liveness/GraphChecker.h>

#include <ATen/Context.h>
#include <ATen/cuda/liveness/capture/Arguments.h>
#include <ATen/cuda/liveness/capture/Capture.h>
#include <ATen/cuda/liveness/capture/OpObserver.h>
#include <ATen/cuda/liveness/checks/Check.h>
#include <ATen/cuda/liveness/checks/Comparison.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/Names.h>
#include <c10/cuda/liveness/StackStore.h>
#include <c10/util/Logging.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include <algorithm>

namespace c10::cuda::liveness {

static std::atomic<uint64_t> checked_captures{0};
static thread_local std::optional<Mode> mode_of_recapture;

static std::pair<std::string_view, uint64_t> keyOf(const Finding& finding) {
  return {finding.diagnosis->kind, finding.input.id};
}

std::shared_ptr<GraphChecker> GraphChecker::create(bool requested) {
  if (const auto mode = std::exchange(mode_of_recapture, std::nullopt)) {
    return std::make_shared<GraphChecker>(
        *mode, /*requested=*/false, /*is_recapture=*/true);
  }
  const Request request =
      std::max(threadRequest(), requested ? Request::Check : Request::None);
  const Mode mode = modeForCapture(request);
  if (mode == Mode::Off) {
    return nullptr;
  }
  const bool asked = request != Request::None;
  std::shared_ptr<GraphChecker> checker;
  try {
    checker = std::make_shared<GraphChecker>(mode, asked);
  } catch (const std::bad_alloc&) {
    if (asked && !onlyWarns(mode)) {
      throw;
    }
    // Not TORCH_WARN, which a filter can turn into an error.
    LOG(WARNING) << "A CUDA graph is not checked, since host memory ran out.";
    return nullptr;
  }
  checker->throwIfRequestFailed();
  return checker;
}

GraphChecker::GraphChecker(Mode mode, bool requested, bool is_recapture)
    : mode_(mode),
      required_(requested && !onlyWarns(mode)),
      is_recapture_(is_recapture),
      number_(is_recapture ? 0 : ++checked_captures),
      inputs_(std::make_shared<WatchList>(AllocationTable::global())) {
  prepare();
}

GraphChecker::~GraphChecker() {
  for (const BlockPtr& range : graph_allocations_) {
    AllocationTable::global().forgetSegment(*range);
  }
  if (inForkedChild()) {
    return;
  }
  coverage_->attempt("a graph's last replay", [&] {
    if (capture_) {
      stopObserving(*capture_);
    }
    std::vector<Finding> findings;
    for (const auto& [kind, check] : checks_) {
      check->collectPastDamage(findings);
    }
    if (!findings.empty()) {
      handler_->report(std::move(findings), info(), Action::WarnAtRelease);
    }
  });
}

// All that can fail before the stream captures.
void GraphChecker::prepare() {
  setUnwinder(torch::unwind::unwind);
  began_at_ = captureTrace();
  prepared_ = coverage_->attempt("this capture at all", [&] {
    at::globalContext().lazyInitDevice(DeviceType::CUDA);
    transcript_ = std::make_shared<Transcript>(/*is_detailed=*/is_recapture_);
    losses_before_ = AllocationTable::global().losses();
    watchCachingAllocator();
    // The tensors of ops still count, which is better than nothing.
    if (driver().cuFuncGetParamInfo_ == nullptr) {
      blind_ = true;
      noteGap(
          "old-driver", "kernel parameters, which needs a CUDA 12.4 driver");
    }
  });
  blind_ = blind_ || !prepared_;
}

void GraphChecker::captureBegan(PoolId pool, uint64_t capture_id) {
  const std::lock_guard lock(mutex_);
  if (prepared_ && !coverage_->attempt("this capture at all", [&] {
        const CUDAStream stream = getCurrentCUDAStream();
        device_ = stream.device_index();
        pool_ = pool;
        capture_ = std::make_shared<Capture>(
            stream,
            capture_id,
            pool,
            began_at_,
            inputs_,
            coverage_,
            transcript_,
            isStrict(mode_));
        opened_ = capture_->collector().opened();
        startObserving(capture_);
      })) {
    blind_ = true;
  }
}

void GraphChecker::readNewNodes() {
  const std::lock_guard lock(mutex_);
  if (capture_) {
    coverage_->attempt("the end of a capture", [&] { capture_->readToEnd(); });
  }
}

void GraphChecker::captureEnded(CUgraph graph, ArrayRef<PoolId> other_pools) {
  {
    const std::lock_guard lock(mutex_);
    const auto capture = std::move(capture_);
    if (capture && !coverage_->attempt("this capture's inputs", [&] {
          stopObserving(*capture);
          makeChecks(*capture, graph, other_pools.vec());
          TORCH_CHECK(
              AllocationTable::global().losses() == losses_before_,
              "host memory ran out, and some allocations were missed");
          has_whole_transcript_ = !coverage_->hasErrors();
        })) {
      // What was gathered may include the graph's own temporaries.
      checks_.clear();
      inputs_->clear();
      blind_ = true;
    }
    captured_ = true;
  }
  // It is about to get an error that says the same.
  if (!(required_ && blind_) && !is_recapture_) {
    warnOfGaps();
  }
}

void GraphChecker::makeChecks(
    Capture& capture,
    CUgraph nodes,
    std::vector<PoolId> pools) {
  auto [unknown, births, allocations] = capture.finish(nodes);
  pools.insert(pools.begin(), capture.pool());
  // Other graphs in this pool may read them, and that is as safe as ever.
  for (const Allocation& allocation : allocations) {
    graph_allocations_.push_back(
        AllocationTable::global().mapped(allocation, capture.pool()));
  }
  LiveTensors tensors(*handler_);
  const Unowned unowned = watchOwners(std::move(unknown), tensors, *inputs_);
  for (const PoolId& pool : pools) {
    inputs_->dropPool(pool);
  }
  if (is_recapture_) {
    return;
  }
  unowned.noteGaps(isStrict(mode_));
  const CaptureRecord record = capture.takeRecord();
  const CapturedGraph graph{
      *inputs_,
      isStrict(mode_) ? inputs_->inputs() : std::vector<Input>(),
      record,
      births,
      unowned,
      tensors,
      *handler_,
      pools,
      capture.device(),
      capture.context(),
      coverage_};
  for (const CheckType* type : checkTypes()) {
    const auto add = [&] {
      if (auto check = type->make(graph); check->isNeeded()) {
        checks_.emplace_back(type->kind, std::move(check));
      }
    };
    if (type->make == nullptr) {
      continue;
    }
    if (!type->strict_only) {
      add();
    } else if (isStrict(mode_)) {
      coverage_->attempt("what a strict check needs", add);
    }
  }
}

// An error in one check does not keep the others from their turn. Returns
// whether there was none.
template <typename Visit>
bool GraphChecker::forEachCheck(const Visit& visit) {
  CUstream stream = nullptr;
  bool complete = checks_.empty() || coverage_->attempt("a replay", [&] {
    stream = getCurrentCUDAStream(device_).stream();
  });
  for (const auto& entry : checks_) {
    if (!entry.second->runsPython()) {
      complete &= coverage_->attempt(
          "what a check watches", [&] { visit(*entry.second, stream); });
    }
  }
  return complete;
}

bool GraphChecker::collect(bool for_replay, std::vector<Finding>& findings) {
  if (inForkedChild() || !captured_) {
    return true;
  }
  std::unique_lock lock(mutex_);
  const bool complete = forEachCheck([&](Check& check, CUstream stream) {
    check.collect({stream, for_replay}, findings);
  });
  lock.unlock();
  for (const auto& [kind, check] : checks_) {
    if (check->runsPython()) {
      check->collect({nullptr, for_replay}, findings);
    }
  }
  lock.lock();
  const auto is_dismissed = [&](const Finding& finding) {
    return for_replay && dismissed_.count(keyOf(finding)) != 0;
  };
  findings.erase(
      std::remove_if(findings.begin(), findings.end(), is_dismissed),
      findings.end());
  return complete;
}

void GraphChecker::decideOnReplay() {
  if (has_dismissals_) {
    if (const size_t rules = handler()->rulesVersion(); rules != rules_) {
      dismiss({}, rules);
    }
  }
  std::vector<Finding> findings;
  const bool complete = collect(/*for_replay=*/true, findings);
  if (!findings.empty()) {
    const size_t rules = handler()->rulesVersion();
    const Action action = onlyWarns(mode_) ? Action::Warn : Action::Raise;
    if (handler()->report(findings, info(), action)) {
      dismiss(findings, rules);
    }
  }
  throwIfRequestFailed();
  // An input has died, though no report of it could be made.
  if (!complete && inputs_->hasNewDeaths() && !onlyWarns(mode_)) {
    throwUnchecked();
  }
  warnOfGaps();
}

void GraphChecker::dismiss(ArrayRef<Finding> findings, size_t rules) {
  const std::lock_guard lock(mutex_);
  if (rules_.exchange(rules) != rules) {
    dismissed_.clear();
  }
  for (const Finding& finding : findings) {
    dismissed_.insert(keyOf(finding));
  }
  has_dismissals_ = !dismissed_.empty();
  std::map<std::string_view, std::set<uint64_t>> ids;
  for (const auto& [kind, id] : dismissed_) {
    ids[kind].insert(id);
  }
  for (const auto& [kind, check] : checks_) {
    check->setDismissed(ids[kind]);
  }
}

void GraphChecker::afterReplay() {
  if (isStrict(mode_)) {
    const std::lock_guard lock(mutex_);
    forEachCheck([](Check& check, CUstream on) { check.onLaunched(on); });
  }
}

void GraphChecker::checkNow() {
  std::vector<Finding> findings;
  const bool complete = collect(/*for_replay=*/false, findings);
  if (!findings.empty()) {
    handler()->report(std::move(findings), info(), Action::Raise);
  }
  if (blind_ || !complete) {
    throwUnchecked();
  }
}

void GraphChecker::throwIfRequestFailed() {
  if (required_ && blind_) {
    throwUnchecked();
  }
}

void GraphChecker::throwUnchecked() {
  std::string reasons;
  for (const CoverageGap& gap : coverage_->gaps()) {
    reasons += " The checker cannot see " + gap.what + ".";
  }
  TORCH_CHECK(false, "This CUDA graph's inputs cannot be checked.", reasons);
}

void GraphChecker::warnOfGaps() {
  coverage_->attempt("its own gaps", [&] {
    for (const CoverageGap& gap : coverage_->takeNewGaps()) {
      handler()->warn(gap);
    }
  });
}

GraphInfo GraphChecker::info() {
  GraphInfo info{number_, began_at_, coverage_->gaps()};
  for (CoverageGap& gap : info.gaps) {
    // It was met on a thread that runs no Python, such as autograd's.
    if (gap.trace.python == nullptr) {
      gap.trace = joinTraces(gap.trace, began_at_);
    }
  }
  return info;
}

bool GraphChecker::needs(const at::TensorBase& tensor) {
  SmallVector<TensorArgument, 3> parts;
  appendTensor(tensor, parts);
  return std::any_of(parts.begin(), parts.end(), [&](const auto& part) {
    return inputs_->liveInputAt(part.storage.address).has_value();
  });
}

bool GraphChecker::madeSinceStart(const at::TensorBase& tensor) {
  SmallVector<TensorArgument, 3> parts;
  appendTensor(tensor, parts);
  return std::any_of(parts.begin(), parts.end(), [&](const auto& part) {
    const auto [block, pool] = AllocationTable::global().locate(part.data);
    return pool != kDefaultPool && block->born > opened_;
  });
}

bool GraphChecker::made(const at::TensorBase& tensor) {
  SmallVector<TensorArgument, 3> parts;
  appendTensor(tensor, parts);
  return std::any_of(parts.begin(), parts.end(), [&](const auto& part) {
    const auto [block, pool] = AllocationTable::global().locate(part.data);
    return pool == pool_ && block && block->born > opened_;
  });
}

std::vector<Allocation> GraphChecker::outputs() {
  return AllocationTable::global().liveBlocksOf(pool_, opened_);
}

void GraphChecker::addGap(std::string_view cause, std::string what) {
  coverage_->note({internName(cause), std::move(what), captureTrace()});
  if (captured_) {
    warnOfGaps();
  }
}

bool GraphChecker::hasFailed() {
  const std::lock_guard lock(mutex_);
  if (capture_ && !capture_->isActive()) {
    coverage_->attempt("later captures", [&] { stopObserving(*capture_); });
    capture_ = nullptr;
    failed_ = true;
  }
  return failed_;
}

void GraphChecker::setHandler(std::shared_ptr<Handler> handler) {
  const std::lock_guard lock(mutex_);
  handler_ = std::move(handler);
  if (capture_) {
    capture_->setHandler(handler_);
  }
}

std::shared_ptr<Handler> GraphChecker::handler() {
  const std::lock_guard lock(mutex_);
  return handler_;
}

// In the same mode, so that nodes are noticed in the same order.
void GraphChecker::expectRecaptureOf(const GraphChecker* graph) {
  mode_of_recapture =
      graph != nullptr ? std::optional(graph->mode_) : std::nullopt;
}

std::vector<at::Generator> GraphChecker::generators() const {
  return has_whole_transcript_ ? transcript_->generators()
                               : std::vector<at::Generator>();
}

size_t GraphChecker::countLaunches(std::string_view op) const {
  if (!has_whole_transcript_) {
    return 0;
  }
  const auto& launches = transcript_->launches();
  return std::count_if(launches.begin(), launches.end(), [&](const auto& each) {
    return each.name == op;
  });
}

void GraphChecker::noteLaunches() {
  coverage_->attempt("the place of a launch", [&] {
    if (const auto info = captureInfo(getCurrentCUDAStream(device_).stream());
        info && transcript_) {
      for (CUgraphNode node : info->frontier) {
        transcript_->noteLaunchOf(node);
      }
    }
  });
}

void GraphChecker::compareWith(GraphChecker& recapture) {
  for (GraphChecker* each : {this, &recapture}) {
    if (each->blind_ || !each->has_whole_transcript_) {
      each->throwUnchecked();
    }
    TORCH_CHECK(
        each->transcript_->isOrdered(),
        "Captures cannot be compared if several threads launch into one.");
  }
  std::vector<Finding> findings;
  if (!coverage_->attempt("how a new capture differs", [&] {
        findings = findDifferences(
            {*transcript_, inputs(), began_at_},
            {*recapture.transcript_, recapture.inputs(), recapture.began_at_});
      })) {
    throwUnchecked();
  }
  if (!findings.empty()) {
    handler()->report(std::move(findings), info(), Action::Raise);
  }
  warnOfGaps();
}

} // namespace c10::cuda::liveness
