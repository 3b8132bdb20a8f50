#include <ATen/cuda/liveness/GraphChecker.h>

#include <ATen/Context.h>
#include <ATen/cuda/liveness/inputs/Workspaces.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/CauseOfFree.h>
#include <c10/cuda/liveness/Stacks.h>
#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

std::atomic<uint64_t> checked_captures{0};

// It costs a replay one flag. CauseOfFree.cpp has its diagnoses.
class DeadInputCheck final : public Check {
 public:
  explicit DeadInputCheck(const CapturedGraph& graph)
      : inputs_(graph.inputs.watched) {}

  void collect(Question question, std::vector<Finding>& findings) override {
    inputs_.appendDead(findings, /*only_new=*/question.for_replay);
  }
  void setDismissed(const std::set<uint64_t>& ids) override {
    inputs_.setDismissed(ids);
  }

 private:
  WatchList& inputs_;
};

std::vector<CheckType>& registry() {
  static auto& types = *new std::vector<CheckType>{
      {kDeadInput, "Deletion", "", 0, makeCheck<DeadInputCheck>}};
  return types;
}

} // namespace

bool registerCheck(CheckType type) {
  const auto is_later = [&](auto& other) { return other.rank > type.rank; };
  registry().insert(
      std::find_if(registry().begin(), registry().end(), is_later), type);
  if (!type.word.empty()) {
    modeWords().emplace(type.word);
  }
  return true;
}

const std::vector<CheckType>& checkTypes() {
  return registry();
}

Request& threadRequest() {
  static thread_local Request request;
  return request;
}

Mode Request::mode() const {
  Mode mode = is_private ? Mode{Mode::Scope::All} : currentMode();
  if (mode.scope == Mode::Scope::OnRequest) {
    mode.scope = is_asked ? Mode::Scope::All : Mode::Scope::Off;
  }
  mode.words.insert(words.begin(), words.end());
  return mode;
}

std::shared_ptr<GraphChecker> GraphChecker::create(bool requested) {
  Request request = std::exchange(threadRequest(), {});
  const bool is_asked = request.is_asked |= requested;
  bool warns = false;
  std::shared_ptr<GraphChecker> checker;
  try {
    Mode mode = request.mode();
    if (mode.scope == Mode::Scope::Off) {
      return nullptr;
    }
    warns = mode.warns;
    checker =
        std::make_shared<GraphChecker>(std::move(mode), std::move(request));
  } catch (const std::bad_alloc&) {
    if (is_asked && !warns) {
      throw;
    }
    // Not TORCH_WARN, which a filter can turn into an error.
    LOG(WARNING) << "A CUDA graph is not checked, since host memory ran out.";
    return nullptr;
  }
  checker->throwIfRequestFailed();
  return checker;
}

// It does all that can fail before the stream captures.
GraphChecker::GraphChecker(Mode mode, Request request)
    : mode_(std::move(mode)),
      required_(request.is_asked && !mode_.warns),
      number_(request.is_private ? 0 : ++checked_captures),
      handler_(
          request.handler ? std::move(request.handler)
                          : std::make_shared<Handler>()),
      inputs_(AllocationTable::global(), record_) {
  record_->began_at = captureTrace();
  record_->is_detailed = request.is_private || !mode_.words.empty();
  blind_ = !coverage_->attempt("this capture at all", [&] {
    at::globalContext().lazyInitDevice(DeviceType::CUDA);
    losses_before_ = AllocationTable::global().losses();
    watchCachingAllocator();
    // The capture may clear one after its last use.
    appendWorkspaces(workspaces_);
    std::vector<Part> parts;
    std::set<std::string_view> words(mode_.words.begin(), mode_.words.end());
    for (const CheckType& type : checkTypes()) {
      if (type.word.empty() || words.count(type.word) != 0) {
        words.insert(type.implies);
        parts.push_back({type, type.observe ? type.observe() : nullptr});
      }
    }
    static const bool is_old = driverSymbol("cuFuncGetParamInfo") == nullptr;
    if (is_old) {
      noteGap(
          "old-driver", "kernel parameters, which needs a CUDA 12.4 driver");
    }
    parts_ = std::move(parts);
  });
  // With an old driver the tensors of ops still count, which is worth having.
  blind_ = blind_ || !coverage_->gaps().empty();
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
      capture_->close();
    }
    std::vector<Finding> findings;
    for (size_t i = 0; captured_ && i < parts_.size(); ++i) {
      parts_[i].check->collectPastDamage(findings);
    }
    if (!findings.empty()) {
      handler_->report(std::move(findings), info(), Action::WarnAtRelease);
    }
  });
}

void GraphChecker::captureBegan(PoolId pool, uint64_t capture_id) {
  const std::lock_guard lock(mutex_);
  record_->pool = pool;
  coverage_->attempt("this capture at all", [&] {
    auto observers = handler_->observers;
    for (const Part& part : parts_) {
      if (part.observer) {
        observers.push_back(part.observer);
      }
    }
    if (!parts_.empty()) {
      capture_ =
          Capture::open(capture_id, record_, coverage_, std::move(observers));
      device_ = capture_->origin.device_index();
    }
  });
}

void GraphChecker::noteLaunches() {
  // It can be called from Python code that runs inside one of our methods.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && capture_) {
    coverage_->attempt(
        "the place of a launch", [&] { capture_->markCurrentStream(); });
  }
}

void GraphChecker::readNodes() {
  const std::lock_guard lock(mutex_);
  coverage_->attempt("this capture's nodes", [&] {
    if (const auto info = capture_ ? capture_->info() : std::nullopt) {
      capture_->readNodes(info->graph);
    }
  });
}

void GraphChecker::captureEnded(CUgraph graph, ArrayRef<PoolId> other_pools) {
  std::unique_lock lock(mutex_);
  const auto capture = std::move(capture_);
  lock.unlock();
  const bool is_whole =
      capture && coverage_->attempt("this capture's inputs", [&] {
        const auto close = make_scope_exit([&] { capture->close(); });
        if (graph != nullptr) {
          capture->readNodes(graph);
        }
        capture->log.close();
        TORCH_CHECK(capture->hasReadNodes(), "its nodes could not be read");
        std::vector<PoolId> pools{record_->pool};
        pools.insert(pools.end(), other_pools.begin(), other_pools.end());
        makeChecks(*capture, pools);
      });
  if (AllocationTable::global().losses() != losses_before_) {
    coverage_->ranOutOfMemory();
  }
  if (!is_whole || coverage_->isOutOfMemory()) {
    // What was gathered may include the graph's own temporaries.
    parts_.clear();
    inputs_.watched.clear();
    blind_ = true;
  }
  for (const Part& part : parts_) {
    runner_ = part.check->runsReplays() ? part.check.get() : runner_;
  }
  always_asks_ = !mode_.words.empty() || (required_ && blind_);
  captured_ = true;
  // Otherwise it is about to get an error that says the same.
  if (!(required_ && blind_) && number_ != 0) {
    warnOfGaps();
  }
}

void GraphChecker::makeChecks(Capture& capture, ArrayRef<PoolId> pools) {
  AllocationTable& table = AllocationTable::global();
  // Other graphs in this pool may read them, and that is as safe as ever.
  for (const Allocation& allocation : record_->allocations) {
    graph_allocations_.push_back(table.mapped(allocation, record_->pool));
  }
  appendWorkspaces(workspaces_);
  const auto& streams = record_->streams;
  const auto is_idle = [&](const Allocation& workspace) {
    return std::count(streams.begin(), streams.end(), workspace.stream) == 0;
  };
  workspaces_.erase(
      std::remove_if(workspaces_.begin(), workspaces_.end(), is_idle),
      workspaces_.end());
  const History history = inputs_.collect(pools, workspaces_);
  capture.close();
  const auto tensors = makeTensorFinder() ? makeTensorFinder()()
                                          : std::make_unique<TensorFinder>();
  Unowned unowned = watchOwners(*tensors, *record_, inputs_);
  CapturedGraph graph{
      *this,
      *record_,
      inputs_,
      history,
      unowned,
      *tensors,
      *handler_,
      pools,
      capture.origin,
      number_ == 0,
      coverage_};
  for (Part& part : std::exchange(parts_, {})) {
    graph.observer = part.observer.get();
    const auto add = [&] {
      if (auto check = part.type.make(graph); check->isNeeded()) {
        parts_.push_back({part.type, nullptr, std::move(check)});
      }
    };
    // An error in a further check does not cost the graph its own.
    part.type.word.empty()
        ? add()
        : void(coverage_->attempt("what a further check needs", add));
  }
  unowned.noteGaps(inputs_);
}

Check* GraphChecker::find(std::string_view kind) const {
  const auto is_it = [&](const Part& part) { return part.type.kind == kind; };
  const auto found = std::find_if(parts_.begin(), parts_.end(), is_it);
  return found != parts_.end() ? found->check.get() : nullptr;
}

bool GraphChecker::hasFailed() {
  const std::lock_guard lock(mutex_);
  coverage_->attempt("later captures", [&] {
    if (capture_ && !capture_->info()) {
      failed_ = true;
      std::exchange(capture_, nullptr)->close();
    }
  });
  return failed_;
}

// An error in one check does not keep the others from their turn. Returns
// whether there was none.
template <typename Visit>
bool GraphChecker::forEachCheck(const Visit& visit) {
  const std::lock_guard lock(mutex_);
  CUstream stream = nullptr;
  bool complete = parts_.empty() || coverage_->attempt("a replay", [&] {
    stream = getCurrentCUDAStream(device_).stream();
  });
  for (const Part& part : parts_) {
    if (!part.check->runsPython()) {
      complete &= coverage_->attempt(
          "what a check watches", [&] { visit(*part.check, stream); });
    }
  }
  return complete;
}

bool GraphChecker::collect(bool for_replay, std::vector<Finding>& findings) {
  if (inForkedChild() || !captured_) {
    return true;
  }
  const bool complete = forEachCheck([&](Check& check, CUstream stream) {
    check.collect({stream, for_replay}, findings);
  });
  for (const Part& part : parts_) {
    if (part.check->runsPython()) {
      part.check->collect({nullptr, for_replay}, findings);
    }
  }
  if (for_replay && has_dismissals_) {
    const std::lock_guard lock(mutex_);
    const auto is_dismissed = [&](const Finding& finding) {
      return dismissed_.count({finding.diagnosis->kind, finding.input.id}) != 0;
    };
    findings.erase(
        std::remove_if(findings.begin(), findings.end(), is_dismissed),
        findings.end());
  }
  return complete;
}

void GraphChecker::decideOnReplay() {
  if (has_dismissals_ && handler_->rulesVersion() != rules_) {
    dismiss({}, handler_->rulesVersion());
  }
  std::vector<Finding> findings;
  const bool complete = collect(/*for_replay=*/true, findings);
  if (!findings.empty()) {
    const size_t rules = handler_->rulesVersion();
    if (handler_->report(
            findings, info(), mode_.warns ? Action::Warn : Action::Raise)) {
      dismiss(findings, rules);
    }
  }
  throwIfRequestFailed();
  // An input has died, though no report of it could be made.
  if (!complete && inputs_.watched.hasNewDeaths() && !mode_.warns) {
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
    dismissed_.emplace(finding.diagnosis->kind, finding.input.id);
  }
  has_dismissals_ = !dismissed_.empty();
  std::map<std::string_view, std::set<uint64_t>> ids;
  for (const auto& [kind, id] : dismissed_) {
    ids[kind].insert(id);
  }
  for (const Part& part : parts_) {
    part.check->setDismissed(ids[part.type.kind]);
  }
}

void GraphChecker::afterReplay() {
  if (!was_replayed_ && !was_replayed_.exchange(true) && !blind_) {
    handler_->onFirstReplay();
  }
  if (always_asks_) {
    forEachCheck([](Check& check, CUstream on) { check.onLaunched(on); });
  }
}

void GraphChecker::checkNow() {
  std::vector<Finding> findings;
  const bool complete = collect(/*for_replay=*/false, findings);
  if (!findings.empty()) {
    handler_->report(std::move(findings), info(), Action::Raise);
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

static CoverageGap withPlace(CoverageGap gap, const Trace& capture) {
  gap.trace.python = gap.trace.python ? gap.trace.python : capture.python;
  return gap;
}

void GraphChecker::noteRegrowth() {
  if (inputs_.watched.hasUnprovenRegrowth()) {
    coverage_->note(
        {"regrown-storage",
         "whether the storage that has grown into a freed input's place is "
         "that input's own"});
  }
}

void GraphChecker::warnOfGaps() {
  coverage_->attempt("its own gaps", [&] {
    noteRegrowth();
    for (CoverageGap& gap : coverage_->takeNewGaps()) {
      handler_->warn(withPlace(std::move(gap), record_->began_at));
    }
  });
}

GraphInfo GraphChecker::info() {
  noteRegrowth();
  GraphInfo info{number_, record_->began_at};
  for (CoverageGap& gap : coverage_->gaps()) {
    info.gaps.push_back(withPlace(std::move(gap), info.began_at));
  }
  return info;
}

} // namespace c10::cuda::liveness
