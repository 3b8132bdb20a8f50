#include <ATen/cuda/liveness/strict/Strict.h>

#include <cstring>
#include <list>

namespace c10::cuda::liveness {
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
class Reader {
 public:
  explicit Reader(CUcontext context) : context_(context) {}
  C10_DISABLE_COPY_AND_ASSIGN(Reader);
  ~Reader() {
    if (stream_ != nullptr) {
      const SideCallGuard guard(context_);
      AT_DRIVER(cuStreamDestroy_v2, stream_);
    }
  }

  std::vector<Address> wordsOf(const Block& block) {
    std::vector<Address> words(block.size / sizeof(Address));
    const size_t bytes = words.size() * sizeof(Address);
    if (block.device.is_cpu()) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      std::memcpy(words.data(), reinterpret_cast<void*>(block.address), bytes);
      return words;
    }
    const SideCallGuard guard(context_);
    const auto ok = [](CUresult result) {
      return succeeded(result, "the contents of a pointer table");
    };
    const bool copied =
        (stream_ != nullptr ||
         ok(AT_DRIVER(
             cuStreamCreate, &stream_, unsigned{CU_STREAM_NON_BLOCKING}))) &&
        ok(AT_DRIVER(
            cuMemcpyDtoHAsync_v2,
            static_cast<void*>(words.data()),
            CUdeviceptr{block.address},
            bytes,
            stream_)) &&
        ok(AT_DRIVER(cuStreamSynchronize, stream_));
    return copied ? words : std::vector<Address>();
  }

 private:
  CUcontext context_;
  CUstream stream_ = nullptr;
};

// The first use of each small block that a kernel outside ATen may read as a
// table, by generation.
std::map<Tick, Index> findCandidates(const CapturedGraph& graph) {
  std::map<Tick, Index> candidates;
  std::vector<Tick> maybe_written;
  for (Index i = 0; i < graph.inputs.accesses.size(); ++i) {
    const Access& access = graph.inputs.accesses[i];
    const BlockPtr& block = access.block;
    if (!block || block->memory == MemoryKind::Segment ||
        isBornHere(graph.record, block) || block->size < sizeof(Address) ||
        block->size > kMaxTableBytes) {
      continue;
    }
    const bool is_upload =
        access.evidence == Evidence::CopySource && block->device.is_cpu();
    if (access.evidence == Evidence::Destination ||
        (graph.record.kindOf(graph.record.nodes[access.node]) == OpKind::Aten &&
         !is_upload)) {
      maybe_written.push_back(block->born);
    } else {
      candidates.emplace(block->born, i);
    }
  }
  // If the graph may write a block, today's contents mean nothing.
  for (const Tick generation : maybe_written) {
    candidates.erase(generation);
  }
  return candidates;
}

// It costs a replay one flag for each table.
class PointerTableCheck final : public Check {
 public:
  explicit PointerTableCheck(const CapturedGraph& graph)
      : context_(contextOf(graph.stream)) {
    Reader reader(context_);
    for (const auto& [generation, access] : findCandidates(graph)) {
      const Use use = graph.inputs.use(access);
      const BlockPtr& table = graph.inputs.accesses[access].block;
      if (table->died == 0 && canHoldAddresses(use.dtype) &&
          graph.inputs.watched.liveInputAt(use.address)) {
        watchTargets(table, use, reader.wordsOf(*table), graph);
      }
    }
  }

  bool isNeeded() const override {
    return !tables_.empty();
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    for (Table& table : tables_) {
      const bool has_deaths = table.targets.list.hasNewDeaths() ||
          (has_dismissals_ && !question.for_replay);
      if (!has_deaths || table.block->died != 0 ||
          !isSettled(question.stream)) {
        continue;
      }
      // A program that rewrites its table looks after the entries itself, and
      // may list a new tensor at a freed one's address.
      const std::vector<Address> words = Reader(context_).wordsOf(*table.block);
      if (!words.empty() && words != table.words) {
        table.targets.list.clear();
      } else if (!words.empty()) {
        table.targets.list.appendDead(
            findings, question.for_replay, &kTargetFreed);
      }
    }
  }

  void setDismissed(const std::set<uint64_t>& ids) override {
    for (Table& table : tables_) {
      table.targets.list.setDismissed(ids);
    }
    has_dismissals_ = !ids.empty();
  }

  void onLaunched(CUstream /*stream*/) override {
    launched_ = true;
  }

 private:
  struct Table {
    BlockPtr block;
    std::vector<Address> words;
    OwnWatchList targets;
  };

  // A queued kernel may be about to rewrite the table. The first replay waits
  // for the stream. Later ones look at the table only if the stream is idle.
  bool isSettled(CUstream stream) const {
    const SideCallGuard guard(context_);
    if (captureInfo(stream)) {
      return false;
    }
    return (launched_ ? AT_DRIVER(cuStreamQuery, stream)
                      : AT_DRIVER(cuStreamSynchronize, stream)) == CUDA_SUCCESS;
  }

  void watchTargets(
      const BlockPtr& block,
      Use use,
      std::vector<Address> words,
      const CapturedGraph& graph) {
    // Asked only of a likely table, since it can take a search of the heap.
    const auto dtype = [&] {
      const auto tensor = graph.tensors.at(use.address);
      return tensor ? tensor->dtype : use.dtype;
    };
    std::vector<std::pair<Address, BlockPtr>> targets;
    for (const Address word : words) {
      if (word <= UINT32_MAX) {
        continue;
      }
      BlockPtr target = AllocationTable::global().locate(word);
      if (!target) {
        if (word >= kMaxPlainNumber && !driverAllocationAt(word)) {
          return;
        }
      } else if (
          target->memory != MemoryKind::Segment &&
          std::count(graph.pools.begin(), graph.pools.end(), target->pool) ==
              0 &&
          !graph.inputs.watched.liveInputAt(word) &&
          (!mayBeTwoNumbers(word) || word == target->address ||
           holdsWords(dtype()))) {
        targets.emplace_back(word, std::move(target));
      }
    }
    if (targets.empty() || !canHoldAddresses(dtype())) {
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

  std::list<Table> tables_;
  CUcontext context_;
  bool launched_ = false;
  bool has_dismissals_ = false;
};

const bool kPointerTableCheck = registerCheck(
    {kTargetFreed.kind, "Deletion", kStrict, 30, makeCheck<PointerTableCheck>});

} // namespace

} // namespace c10::cuda::liveness
