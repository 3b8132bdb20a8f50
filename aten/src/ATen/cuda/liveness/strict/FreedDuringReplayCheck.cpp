#include <ATen/cuda/liveness/strict/Strict.h>

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/liveness/AllocatorWatcher.h>
#include <c10/cuda/liveness/Stacks.h>

#include <map>
#include <mutex>

namespace c10::cuda::liveness {
namespace {

using CUDACachingAllocator::TraceEntry;

constexpr Diagnosis kFreedDuringReplay{
    "freed-during-replay",
    "no-record-stream",
    "became reusable while a replay on another stream was still running",
    "Call record_stream() on the tensor with the replay's stream, or make the "
    "tensor's own stream wait for that one before the free."};

// Well above the resolution of events.
constexpr float kMinOverlapMs = 0.01F;

using Event = std::shared_ptr<CUevent_st>;

// An event must belong to its stream's context, which need not be the graph's.
// A new one is made unless `reusable` was last recorded on this stream.
Event recordOn(CUstream stream, Event reusable = nullptr) {
  constexpr const char* kWhat = "when a replay ends";
  Event event = std::move(reusable);
  if (!event) {
    CUcontext context = contextOf(stream);
    if (context == nullptr) {
      return nullptr;
    }
    const SideCallGuard guard(context);
    CUevent made = nullptr;
    if (!succeeded(
            AT_DRIVER(cuEventCreate, &made, unsigned{CU_EVENT_DEFAULT}),
            kWhat)) {
      return nullptr;
    }
    event = Event(made, [](CUevent old) {
      if (!inForkedChild()) {
        AT_DRIVER(cuEventDestroy_v2, old);
      }
    });
  }
  return succeeded(AT_DRIVER(cuEventRecord, event.get(), stream), kWhat)
      ? event
      : nullptr;
}

bool isDone(const Event& event) {
  return AT_DRIVER(cuEventQuery, event.get()) == CUDA_SUCCESS;
}

// Stream waits cannot be seen, so the order is measured: the free did harm if
// the stream that took the memory again got there before the replay ended.
struct Suspect {
  size_t input = 0;
  size_t size = 0;
  Trace freed_at;
  Event replay_ended;
  // Null for as long as nothing has taken the memory.
  Event taken;
};

// The part of the check that the freeing thread shares.
struct LastReplay {
  // Taken under the allocator's lock, so never allocate GPU memory under it.
  std::mutex mutex;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  Event ended;
  // By address: what was freed during a replay, and has not been taken again.
  std::map<Address, Suspect> untaken;
  // The end of the last replay that any of those was freed in.
  Event untaken_until;
  std::vector<Suspect> suspects;
  std::shared_ptr<Coverage> coverage;
  // For each input: whether the block at its address is still the graph's.
  std::vector<bool> is_ours;
  std::vector<size_t> freed_since_launch;

  // Both return whether any memory is untaken.
  bool onReusable(size_t input, const TraceEntry& entry) {
    const std::lock_guard lock(mutex);
    if (!is_ours.at(input)) {
      return false;
    }
    is_ours[input] = false;
    freed_since_launch.push_back(input);
    if (!ended || entry.stream_ == stream) {
      return false;
    }
    const SideCallGuard guard(context);
    if (isDone(ended)) {
      ended = nullptr;
      return false;
    }
    untaken[entry.addr_] = {
        input, entry.size_, captureTraceOfFree(), ended, nullptr};
    untaken_until = ended;
    return true;
  }

  bool onTaken(const TraceEntry& entry) {
    const std::lock_guard lock(mutex);
    const SideCallGuard guard(context);
    auto* const taker = static_cast<CUstream>(entry.stream_);
    if (untaken.empty() || isDone(untaken_until)) {
      untaken.clear();
    }
    auto next = untaken.lower_bound(entry.addr_ + entry.size_);
    while (next != untaken.begin() &&
           std::prev(next)->first + std::prev(next)->second.size >
               entry.addr_) {
      Suspect suspect = std::move(untaken.extract(std::prev(next)).mapped());
      if (!captureInfo(taker)) {
        suspect.taken = recordOn(taker);
      }
      if (suspect.taken) {
        suspects.push_back(std::move(suspect));
      }
    }
    return !untaken.empty();
  }
};

struct Readers {
  // The inputs of all strict graphs, by address.
  std::unordered_map<
      Address,
      ska::flat_hash_map<std::shared_ptr<LastReplay>, size_t>>
      by_address;
  // The graphs that have untaken memory.
  std::set<std::shared_ptr<LastReplay>> exposed;
};
// Spares most allocations the lock.
std::atomic<bool> any_is_exposed{false};

void setExposed(const std::shared_ptr<LastReplay>& replay, bool is_exposed) {
  const Locked<Readers> readers;
  if (is_exposed) {
    readers->exposed.insert(replay);
  } else {
    readers->exposed.erase(replay);
  }
  any_is_exposed = !readers->exposed.empty();
}

// record_stream() puts this event off until the other stream has caught up.
void onFreeCompleted(const TraceEntry& entry) {
  std::vector<std::pair<std::shared_ptr<LastReplay>, size_t>> replays;
  {
    const Locked<Readers> readers;
    const auto found = readers->by_address.find(entry.addr_);
    if (found != readers->by_address.end()) {
      replays.assign(found->second.begin(), found->second.end());
    }
  }
  for (const auto& reader : replays) {
    reader.first->coverage->attempt("a free", [&] {
      if (reader.first->onReusable(reader.second, entry)) {
        setExposed(reader.first, true);
      }
    });
  }
}

void onMemoryTaken(const TraceEntry& entry) {
  const auto replays = Locked<Readers>()->exposed;
  for (const auto& replay : replays) {
    replay->coverage->attempt("an allocation", [&] {
      if (!replay->onTaken(entry)) {
        setExposed(replay, false);
      }
    });
  }
}

// A segment's release waits for the whole device, but an unmapping does not.
void onAllocatorEvent(const TraceEntry& entry) {
  try {
    if (entry.action_ == TraceEntry::FREE_COMPLETED && !inForkedChild()) {
      onFreeCompleted(entry);
    } else if (
        any_is_exposed && !inForkedChild() &&
        (entry.action_ == TraceEntry::ALLOC ||
         entry.action_ == TraceEntry::SEGMENT_UNMAP)) {
      onMemoryTaken(entry);
    }
  } catch (const std::bad_alloc&) {
    ++AllocationTable::global().losses();
  }
}

// It costs a replay one event.
class FreedDuringReplayCheck final : public Check {
 public:
  ~FreedDuringReplayCheck() override {
    setExposed(last_replay_, false);
    const Locked<Readers> readers;
    auto& all = readers->by_address;
    for (const Input& input : inputs_) {
      const auto found = all.find(input.address);
      if (found != all.end() && found->second.erase(last_replay_) != 0 &&
          found->second.empty()) {
        all.erase(found);
      }
    }
  }

  explicit FreedDuringReplayCheck(const CapturedGraph& graph)
      : watched_(graph.inputs.watched) {
    if (!hasCachingAllocator()) {
      return;
    }
    // Attached here, so that the default mode pays nothing for it.
    [[maybe_unused]] static const bool attached =
        (CUDACachingAllocator::attachAllocatorTraceTracker(onAllocatorEvent),
         true);
    last_replay_->context = contextOf(graph.stream);
    last_replay_->coverage = graph.coverage;
    const std::vector<Input> inputs = watched_.inputs();
    last_replay_->is_ours.assign(inputs.size(), true);
    const Locked<Readers> readers;
    for (const Input& input : inputs) {
      // The stream of a block in another graph's pool may no longer exist, and
      // the events of two GPUs cannot be compared.
      if (input.memory == MemoryKind::Cached && input.alive &&
          input.pool == kDefaultPool &&
          input.device.index() == graph.stream.device_index()) {
        readers->by_address[input.address][last_replay_] = inputs_.size();
        inputs_.push_back(input);
      }
    }
  }

  bool isNeeded() const override {
    return !inputs_.empty();
  }

  void collect(Question /*question*/, std::vector<Finding>& findings) override {
    collectPastDamage(findings);
  }

  void collectPastDamage(std::vector<Finding>& findings) override {
    const std::lock_guard lock(last_replay_->mutex);
    std::vector<Suspect> undecided;
    for (Suspect& suspect : last_replay_->suspects) {
      const SideCallGuard guard(last_replay_->context);
      if (!isDone(suspect.taken)) {
        undecided.push_back(std::move(suspect));
      } else if (overlapped(suspect)) {
        findings.push_back(
            {&kFreedDuringReplay,
             inputs_[suspect.input],
             suspect.freed_at,
             {}});
      }
    }
    // The damage is done and no later replay repeats it, so it is told once.
    last_replay_->suspects = std::move(undecided);
  }

  void onLaunched(CUstream stream) override {
    const std::lock_guard lock(last_replay_->mutex);
    const SideCallGuard guard(last_replay_->context);
    Event& ended = last_replay_->ended;
    const bool reusable =
        ended.use_count() == 1 && last_replay_->stream == stream;
    ended = recordOn(stream, reusable ? ended : nullptr);
    last_replay_->stream = stream;
    // A storage that has regrown in place is the graph's input again.
    for (const size_t input :
         std::exchange(last_replay_->freed_since_launch, {})) {
      last_replay_->is_ours[input] =
          watched_.liveInputAt(inputs_[input].address).has_value();
    }
  }

 private:
  static bool overlapped(const Suspect& suspect) {
    float milliseconds = 0;
    const CUresult result = AT_DRIVER(
        cuEventElapsedTime,
        &milliseconds,
        suspect.taken.get(),
        suspect.replay_ended.get());
    return result == CUDA_ERROR_NOT_READY ||
        (succeeded(result, "whether a free overlapped a replay") &&
         milliseconds > kMinOverlapMs);
  }

  WatchList& watched_;
  std::vector<Input> inputs_;
  const std::shared_ptr<LastReplay> last_replay_ =
      std::make_shared<LastReplay>();
};

const bool kFreedDuringReplayCheck = registerCheck(
    {kFreedDuringReplay.kind,
     "Deletion",
     kStrict,
     60,
     makeCheck<FreedDuringReplayCheck>});

} // namespace

} // namespace c10::cuda::liveness
