#include <ATen/cuda/liveness/strict/Strict.h>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kFreed{
    "foreign-memory-freed",
    "freed",
    "came from outside PyTorch's allocators, and was freed",
    "A library freed a buffer that the graph uses, perhaps to grow it. Warm it "
    "up with the largest input before the capture, or capture again."};
constexpr Diagnosis kUnmapped{
    "foreign-memory-freed",
    "unmapped",
    "is not mapped",
    "Map the memory at the same address again before the replay, for example "
    "by waking the engine that put it to sleep."};

// Memory that its owner maps by hand may be unmapped and mapped again.
bool isMappedByHand(Address address) {
  CUmemGenericAllocationHandle handle = 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* pointer = reinterpret_cast<void*>(address);
  if (AT_DRIVER(cuMemRetainAllocationHandle, &handle, pointer) !=
      CUDA_SUCCESS) {
    return false;
  }
  AT_DRIVER(cuMemRelease, handle);
  return true;
}

// It costs a replay one driver query for each foreign allocation.
class ForeignMemoryCheck final : public Check {
 public:
  explicit ForeignMemoryCheck(const CapturedGraph& graph) {
    const SideCallGuard guard(contextOf(graph.stream));
    for (const auto& [access, allocation] :
         std::exchange(graph.unowned.known_to_driver, {})) {
      const Use use = graph.inputs.use(access);
      // Nothing tells a library's pool from a plain allocation.
      noteGap(
          "unowned-memory",
          "frees of memory that no tensor owns, unless its library or process "
          "returns it to the driver",
          use.trace);
      if (Target& target = targetFor(allocation, use); target.inputs.empty()) {
        Input input;
        input.id = input.address = allocation.address;
        input.size = allocation.size;
        input.device = allocation.device;
        input.memory = MemoryKind::Raw;
        input.uses = {use};
        target.inputs.emplace_back(std::move(input), nullptr);
      }
    }
    for (const Input& input : graph.inputs.watched.inputs()) {
      // A MemPool's allocator, too, can unmap memory behind PyTorch's back.
      const bool in_foreign_hands = input.memory == MemoryKind::Imported ||
          input.memory == MemoryKind::Pluggable || input.pool != kDefaultPool;
      const Use& use = input.uses.front();
      const auto allocation = input.alive && in_foreign_hands
          ? driverAllocationAt(use.address)
          : std::nullopt;
      if (!allocation) {
        continue;
      }
      Target& target = targetFor(*allocation, use);
      if (target.mapped_by_hand || input.memory == MemoryKind::Imported) {
        target.inputs.emplace_back(
            input, AllocationTable::global().locate(use.address));
      }
    }
    for (auto next = targets_.begin(); next != targets_.end();) {
      next = next->second.inputs.empty() ? targets_.erase(next) : ++next;
    }
  }

  bool isNeeded() const override {
    return !targets_.empty();
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    for (const auto& [id, target] : targets_) {
      if (question.for_replay && target.dismissed) {
        continue;
      }
      const auto now = driverAllocationAt(target.address);
      if (now && (target.mapped_by_hand || now->id == id)) {
        continue;
      }
      Holder holder{Holder::State::Returned};
      if (now) {
        holder = {Holder::State::Allocated, now->address, now->size, {}};
      }
      for (const auto& [input, block] : target.inputs) {
        // A death that the table saw has a better report.
        if (!block || block->died == 0) {
          findings.push_back(
              {target.mapped_by_hand ? &kUnmapped : &kFreed,
               input,
               {},
               holder});
          findings.back().input.alive = false;
        }
      }
    }
  }

  void setDismissed(const std::set<uint64_t>& ids) override {
    for (auto& [id, target] : targets_) {
      target.dismissed = std::any_of(
          target.inputs.begin(), target.inputs.end(), [&](const auto& each) {
            return ids.count(each.first.id) != 0;
          });
    }
  }

 private:
  // One of the driver's allocations, and the inputs that lie in it.
  struct Target {
    Address address = 0;
    bool mapped_by_hand = false;
    bool dismissed = false;
    std::vector<std::pair<Input, BlockPtr>> inputs;
  };

  Target& targetFor(const DriverAllocation& allocation, const Use& use) {
    const auto [position, is_new] = targets_.try_emplace(allocation.id);
    if (is_new) {
      position->second = {use.address, isMappedByHand(use.address)};
    }
    return position->second;
  }

  // By the allocation's id.
  std::map<uint64_t, Target> targets_;
};

const bool kForeignMemoryCheck = registerCheck(
    {kFreed.kind, "Deletion", kStrict, 50, makeCheck<ForeignMemoryCheck>});

} // namespace

} // namespace c10::cuda::liveness
