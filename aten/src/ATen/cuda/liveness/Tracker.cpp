#include <ATen/cuda/liveness/Tracker.h>

#include <ATen/cuda/liveness/Capture.h>
#include <ATen/cuda/liveness/NeverThrow.h>
#include <ATen/cuda/liveness/OpObserver.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/Lock.h>

#include <algorithm>

namespace at::cuda::liveness {

Tracker::Tracker(Mode mode, PoolId requested_pool)
    : mode_(mode), inputs_(std::make_shared<WatchList>(Ledger::global())) {
  if (mode_ == Mode::Strict) {
    ++Ledger::global().alerts();
  }
  neverThrow("this capture at all", [&] { begin(requested_pool); });
}

void Tracker::begin(PoolId requested_pool) {
  // The driver comes first: without one there is no stream to ask for.
  const Driver& calls = driver();
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const auto info = captureInfo(stream.stream());
  TORCH_CHECK(info, "the current stream is not capturing");
  device_ = stream.device_index();
  watchCachingAllocator();
  if (mode_ == Mode::Strict) {
    CUcontext context = nullptr;
    succeeded(calls.cuStreamGetCtx_(stream.stream(), &context), "a context");
    context_ = context;
    checks_ = {
        makeDroppedGradientCheck(),
        makePageableMemoryCheck(),
        makePointerTableCheck(),
        makePoolOverwriteCheck(),
        makeForeignMemoryCheck(),
        makeInFlightFreeCheck()};
  }
  capture_ = std::make_shared<Capture>(
      stream, info->id, requested_pool, inputs_, checks_);
  startObserving(capture_);
}

Tracker::~Tracker() {
  if (mode_ == Mode::Strict) {
    --Ledger::global().alerts();
  }
  if (capture_ && !inForkedChild()) {
    liveness::stopObserving(*capture_);
  }
  for (const BlockPtr& range : graph_allocations_) {
    Ledger::global().forgetSegment(*range);
  }
}

void Tracker::stopObserving() {
  const std::lock_guard lock(mutex_);
  if (capture_) {
    liveness::stopObserving(*capture_);
    neverThrow("the end of a capture", [&] { capture_->stop(); });
  }
}

void Tracker::finish(PoolId pool) {
  const std::lock_guard lock(mutex_);
  if (const auto capture = std::move(capture_)) {
    liveness::stopObserving(*capture);
    neverThrow("some inputs", [&] { completeInputs(*capture, pool); });
  }
}

void Tracker::completeInputs(Capture& capture, PoolId pool) {
  capture.finish(pool);
  Recording& recording = capture.recording();
  // Other graphs in this pool may read them, and that is as safe as ever.
  for (const Allocation& allocation : recording.graphAllocations()) {
    graph_allocations_.push_back(Ledger::global().mapped(allocation, pool));
  }
  LiveTensors tensors;
  const Unowned unowned =
      claimStrays(recording.takeStrays(), tensors, *inputs_);
  if (mode_ != Mode::Strict) {
    const auto& raw = unowned.known_to_driver;
    if (!unowned.pageable.empty() ||
        std::any_of(raw.begin(), raw.end(), [](const auto& stray) {
          return stray.first.evidence != Evidence::Field ||
              stray.first.dtype != ScalarType::Undefined;
        })) {
      noteBlindSpot(
          "frees of pageable memory, or of memory that no tensor owns, and a "
          "graph uses some. TORCH_CUDA_GRAPH_LIVENESS=strict checks those too");
    }
    return;
  }
  const std::vector<Input> inputs = inputs_->inputs();
  const CapturedGraph graph{
      inputs,
      recording.births(),
      unowned,
      tensors,
      pool,
      static_cast<CUcontext>(context_)};
  StrictChecks needed;
  for (const auto& check : checks_) {
    if (check->onCaptured(graph)) {
      needed.push_back(check);
    }
  }
  checks_ = std::move(needed);
}

void Tracker::holdPool(PoolId pool) {
  if (pool == kDefaultPool) {
    return;
  }
  inputs_->dropPool(pool);
  const std::lock_guard lock(mutex_);
  for (const auto& check : checks_) {
    check->onPoolHeld(pool);
  }
}

const std::atomic<bool>& Tracker::needsAttention() const {
  static const std::atomic<bool> always{true};
  return mode_ == Mode::Strict ? always : inputs_->flag();
}

std::vector<Input> Tracker::inputs() {
  return inputs_->inputs();
}

std::vector<Finding> Tracker::collect(bool with_dead_inputs) {
  // Until the capture ends, its own pool's blocks are still on the list.
  if (capture_ || inForkedChild()) {
    return {};
  }
  std::vector<Finding> findings;
  if (with_dead_inputs) {
    findings = inputs_->deadInputs();
  }
  if (!checks_.empty()) {
    neverThrow("what strict mode checks", [&] {
      CUstream stream = c10::cuda::getCurrentCUDAStream(device_).stream();
      for (const auto& check : checks_) {
        check->collect(stream, findings);
      }
    });
  }
  return findings;
}

std::vector<Finding> Tracker::allFindings() {
  const std::lock_guard lock(mutex_);
  return collect(/*with_dead_inputs=*/true);
}

std::vector<Finding> Tracker::newFindings() {
  const std::lock_guard lock(mutex_);
  const uint64_t deaths = inputs_->deaths();
  const bool flagged = inputs_->flag();
  std::vector<Finding> findings = collect(flagged);
  const auto isDismissed = [&](const Finding& finding) {
    return dismissed_.count(
               {std::string(finding.diagnosis->kind), finding.input.id}) != 0;
  };
  findings.erase(
      std::remove_if(findings.begin(), findings.end(), isDismissed),
      findings.end());
  if (flagged && findings.empty() && !capture_) {
    inputs_->acknowledge(deaths);
  }
  return findings;
}

void Tracker::dismiss(std::string_view kind, uint64_t input_id) {
  const std::lock_guard lock(mutex_);
  dismissed_.emplace(kind, input_id);
}

void Tracker::launched() {
  if (mode_ != Mode::Strict) {
    return;
  }
  const std::lock_guard lock(mutex_);
  neverThrow("a replay", [&] {
    CUstream stream = c10::cuda::getCurrentCUDAStream(device_).stream();
    for (const auto& check : checks_) {
      check->onLaunched(stream);
    }
  });
}

} // namespace at::cuda::liveness
