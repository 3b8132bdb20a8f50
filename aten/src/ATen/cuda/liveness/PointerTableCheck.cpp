#include <ATen/cuda/liveness/StrictCheck.h>

#include <c10/util/ScopeExit.h>

#include <cstring>
#include <list>

namespace at::cuda::liveness {
namespace {

constexpr Diagnosis kTargetFreed{
    "pointer-table-target-freed",
    "deleted",
    "is listed in a table of pointers that a kernel reads, and was freed",
    "Keep every tensor in the table alive, or write the new addresses into "
    "the same table before the replay."};

constexpr size_t kMaxTableBytes = size_t{64} * 1024;
// Beside its pointers, a table may hold sizes and offsets.
constexpr Address kMaxPlainNumber = Address{1} << 40;

bool holdsWords(ScalarType dtype) {
  return dtype == ScalarType::Long || dtype == ScalarType::UInt64;
}

bool canHoldAddresses(ScalarType dtype) {
  return holdsWords(dtype) || dtype == ScalarType::Undefined ||
      dtype == ScalarType::Byte || dtype == ScalarType::Char;
}

// Reads on a stream of its own, so that it waits for no one else's work.
std::vector<Address> readWords(const Block& block, CUcontext context) {
  std::vector<Address> words(block.size / sizeof(Address));
  const size_t bytes = words.size() * sizeof(Address);
  if (block.device.is_cpu()) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    std::memcpy(words.data(), reinterpret_cast<void*>(block.address), bytes);
    return words;
  }
  const Driver& calls = driver();
  const SideCallGuard guard(context);
  constexpr const char* kWhat = "the contents of a pointer table";
  CUstream stream = nullptr;
  if (!succeeded(
          calls.cuStreamCreate_(&stream, CU_STREAM_NON_BLOCKING), kWhat)) {
    return {};
  }
  const auto destroy =
      c10::make_scope_exit([&] { calls.cuStreamDestroy_v2_(stream); });
  const bool copied = succeeded(
                          calls.cuMemcpyDtoHAsync_v2_(
                              words.data(), block.address, bytes, stream),
                          kWhat) &&
      succeeded(calls.cuStreamSynchronize_(stream), kWhat);
  return copied ? words : std::vector<Address>();
}

class PointerTableCheck final : public StrictCheck {
 public:
  void onUse(const ObservedUse& use) override {
    const BlockPtr& block = use.location.block;
    if (!block || block->memory == MemoryKind::Segment ||
        block->size < sizeof(Address) || block->size > kMaxTableBytes) {
      return;
    }
    const Reference& reference = use.reference;
    const bool is_upload =
        reference.evidence == Evidence::CopySource && block->device.is_cpu();
    const bool by_aten = use.op.launch.kind == Launch::Kind::AtenOp;
    if (reference.evidence == Evidence::Destination ||
        (by_aten && !is_upload)) {
      // The graph may write it, and then today's contents mean nothing.
      maybe_written_.insert(block->born);
    } else if (!use.born_in_capture && candidates_.count(block->born) == 0) {
      candidates_.emplace(
          block->born, std::pair(block, use.site.use(reference)));
    }
  }

  bool onCaptured(const CapturedGraph& graph) override {
    context_ = graph.context;
    for (const Input& input : graph.inputs) {
      direct_inputs_.insert(input.id);
    }
    for (const auto& [generation, candidate] : candidates_) {
      const auto& [block, use] = candidate;
      if (block->died != 0 || maybe_written_.count(generation) != 0 ||
          direct_inputs_.count(generation) == 0) {
        continue;
      }
      const TensorArgument* tensor = graph.tensors.at(use.address);
      const ScalarType dtype = tensor != nullptr ? tensor->dtype : use.dtype;
      if (canHoldAddresses(dtype)) {
        watchTargets(block, use, holdsWords(dtype), graph.pool);
      }
    }
    candidates_ = {};
    maybe_written_ = {};
    direct_inputs_ = {};
    return !tables_.empty();
  }

  void collect(CUstream stream, std::vector<Finding>& findings) override {
    for (Table& table : tables_) {
      if (!table.targets.flag() || table.block->died != 0 ||
          !isSettled(stream)) {
        continue;
      }
      // A program that rewrites its table looks after the entries itself, and
      // may list a new tensor at a freed one's address.
      if (readWords(*table.block, context_) != table.words) {
        table.targets.clear();
      }
      const uint64_t deaths = table.targets.deaths();
      const size_t before = findings.size();
      for (Finding& finding : table.targets.deadInputs()) {
        finding.diagnosis = &kTargetFreed;
        findings.push_back(std::move(finding));
      }
      if (findings.size() == before) {
        table.targets.acknowledge(deaths);
      }
    }
  }

  void onPoolHeld(PoolId pool) override {
    for (Table& table : tables_) {
      table.targets.dropPool(pool);
    }
  }

  void onLaunched(CUstream /*stream*/) override {
    launched_ = true;
  }

 private:
  struct Table {
    BlockPtr block;
    std::vector<Address> words;
    WatchList targets{Ledger::global()};
  };

  // A queued kernel may be about to rewrite the table. Only the first replay
  // waits for it; later ones put the question off until the stream is idle.
  bool isSettled(CUstream stream) const {
    const SideCallGuard guard(context_);
    if (captureInfo(stream)) {
      return false;
    }
    const auto ask =
        launched_ ? driver().cuStreamQuery_ : driver().cuStreamSynchronize_;
    return ask(stream) == CUDA_SUCCESS;
  }

  void watchTargets(
      const BlockPtr& block,
      Use use,
      bool holds_words,
      PoolId own_pool) {
    std::vector<Address> words = readWords(*block, context_);
    std::vector<std::pair<Address, BlockPtr>> targets;
    for (const Address word : words) {
      auto [target, pool] = Ledger::global().locate(word);
      if (!target) {
        if (word >= kMaxPlainNumber && !driverAllocationAt(word)) {
          return;
        }
      } else if (
          target->memory != MemoryKind::Segment && pool != own_pool &&
          direct_inputs_.count(target->born) == 0 &&
          (holds_words || !mayBeTwoNumbers(word) || word == target->address)) {
        targets.emplace_back(word, std::move(target));
      }
    }
    if (targets.empty()) {
      return;
    }
    Table& table = tables_.emplace_back();
    table.block = block;
    table.words = std::move(words);
    use.evidence = Evidence::PointerTable;
    use.dtype = ScalarType::Undefined;
    use.shape.clear();
    for (const auto& [address, target] : targets) {
      use.address = address;
      table.targets.add(target, use);
    }
  }

  // By generation, and for the length of the capture.
  std::map<Tick, std::pair<BlockPtr, Use>> candidates_;
  ska::flat_hash_set<Tick> maybe_written_;
  ska::flat_hash_set<Tick> direct_inputs_;

  std::list<Table> tables_;
  CUcontext context_ = nullptr;
  bool launched_ = false;
};

} // namespace

std::shared_ptr<StrictCheck> makePointerTableCheck() {
  return std::make_shared<PointerTableCheck>();
}

} // namespace at::cuda::liveness
