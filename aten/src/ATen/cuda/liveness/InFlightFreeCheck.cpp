#include <ATen/cuda/liveness/StrictCheck.h>

#include <ATen/cuda/liveness/NeverThrow.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/Lock.h>
#include <c10/cuda/liveness/StackStore.h>

#include <mutex>

namespace at::cuda::liveness {
namespace {

using c10::cuda::CUDACachingAllocator::TraceEntry;

constexpr Diagnosis kFreedInFlight{
    "freed-during-replay",
    "no-record-stream",
    "became reusable while a replay on another stream was still running",
    "Call record_stream() on the tensor with the replay's stream, or make the "
    "tensor's own stream wait for that one before the free."};

// Well above the resolution of events.
constexpr float kMinOverlapMs = 0.01F;

using Event = std::shared_ptr<CUevent_st>;

Event makeEvent() {
  CUevent event = nullptr;
  if (!succeeded(
          driver().cuEventCreate_(&event, CU_EVENT_DEFAULT),
          "when a replay ends")) {
    return nullptr;
  }
  return {event, [](CUevent old) {
            if (!inForkedChild()) {
              driver().cuEventDestroy_v2_(old);
            }
          }};
}

bool isDone(const Event& event) {
  return driver().cuEventQuery_(event.get()) == CUDA_SUCCESS;
}

// Stream waits cannot be seen, so the order is measured: the free is unsafe if
// the block's stream passes it before the replay ends.
struct Suspect {
  size_t input = 0;
  Trace freed_at;
  Event freed;
  Event replay_ended;
};

// The part of the check that the freeing thread shares.
struct Flight {
  // Taken under the allocator's lock, so never allocate GPU memory under it.
  std::mutex mutex;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  Event ended;
  std::vector<Suspect> suspects;

  void onReusable(size_t input, CUstream block_stream) {
    const std::lock_guard lock(mutex);
    if (!ended || block_stream == stream) {
      return;
    }
    const SideCallGuard guard(context);
    if (isDone(ended)) {
      ended = nullptr;
    } else if (!captureInfo(block_stream)) {
      Event freed = makeEvent();
      if (freed &&
          driver().cuEventRecord_(freed.get(), block_stream) == CUDA_SUCCESS) {
        suspects.push_back({input, captureTrace(), std::move(freed), ended});
      }
    }
  }
};

// The inputs of all strict graphs, by address. Guarded by the StateLock.
using Readers = std::
    unordered_map<Address, ska::flat_hash_map<std::shared_ptr<Flight>, size_t>>;

Readers& readers() {
  static auto& instance = *new Readers();
  return instance;
}

// record_stream() puts this event off until the other stream has caught up.
void onAllocatorEvent(const TraceEntry& entry) {
  if (entry.action_ != TraceEntry::FREE_COMPLETED || inForkedChild()) {
    return;
  }
  neverThrow("a free", [&] {
    std::vector<std::pair<std::shared_ptr<Flight>, size_t>> flights;
    {
      StateLock lock;
      const auto found = readers().find(entry.addr_);
      if (found != readers().end()) {
        flights.assign(found->second.begin(), found->second.end());
      }
    }
    for (const auto& [flight, input] : flights) {
      flight->onReusable(input, static_cast<CUstream>(entry.stream_));
    }
  });
}

class InFlightFreeCheck final : public StrictCheck {
 public:
  ~InFlightFreeCheck() override {
    StateLock lock;
    for (const Input& input : inputs_) {
      const auto found = readers().find(input.address);
      if (found != readers().end() && found->second.erase(flight_) != 0 &&
          found->second.empty()) {
        readers().erase(found);
      }
    }
  }

  bool onCaptured(const CapturedGraph& graph) override {
    if (!watchCachingAllocator()) {
      return false;
    }
    // Attached here, so that the default mode pays nothing for it.
    [[maybe_unused]] static const bool attached =
        (c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(
             onAllocatorEvent),
         true);
    flight_->context = graph.context;
    StateLock lock;
    for (const Input& input : graph.inputs) {
      // The stream of a block in another graph's pool may no longer exist.
      if (input.memory == MemoryKind::Cached && input.alive &&
          input.pool == kDefaultPool) {
        readers()[input.address][flight_] = inputs_.size();
        inputs_.push_back(input);
      }
    }
    return !inputs_.empty();
  }

  void collect(CUstream /*stream*/, std::vector<Finding>& findings) override {
    const std::lock_guard lock(flight_->mutex);
    std::vector<Suspect> undecided;
    for (Suspect& suspect : flight_->suspects) {
      const SideCallGuard guard(flight_->context);
      if (!isDone(suspect.freed)) {
        undecided.push_back(std::move(suspect));
      } else if (overlapped(suspect)) {
        findings.push_back(
            {&kFreedInFlight, inputs_[suspect.input], suspect.freed_at, {}});
      }
    }
    // The damage is done and no later replay repeats it, so it is told once.
    flight_->suspects = std::move(undecided);
  }

  void onLaunched(CUstream stream) override {
    const std::lock_guard lock(flight_->mutex);
    const SideCallGuard guard(flight_->context);
    Event& ended = flight_->ended;
    if (!ended || ended.use_count() > 1) {
      ended = makeEvent();
    }
    if (ended && driver().cuEventRecord_(ended.get(), stream) != CUDA_SUCCESS) {
      ended = nullptr;
    }
    flight_->stream = stream;
  }

 private:
  static bool overlapped(const Suspect& suspect) {
    float milliseconds = 0;
    const CUresult result = driver().cuEventElapsedTime_(
        &milliseconds, suspect.freed.get(), suspect.replay_ended.get());
    return result == CUDA_ERROR_NOT_READY ||
        (result == CUDA_SUCCESS && milliseconds > kMinOverlapMs);
  }

  std::vector<Input> inputs_;
  const std::shared_ptr<Flight> flight_ = std::make_shared<Flight>();
};

} // namespace

std::shared_ptr<StrictCheck> makeInFlightFreeCheck() {
  return std::make_shared<InFlightFreeCheck>();
}

} // namespace at::cuda::liveness
