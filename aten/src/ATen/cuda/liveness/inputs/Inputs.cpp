#include <ATen/cuda/liveness/inputs/Inputs.h>

#include <c10/cuda/liveness/Coverage.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Spellings.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

// The caching allocator's. Blocks with a smaller gap are neighbours.
constexpr size_t kBlockAlignment = 512;

template <typename List, typename Item>
bool has(const List& list, const Item& item) {
  return std::find(list.begin(), list.end(), item) != list.end();
}

} // namespace

Use useBy(const Record& record, Index op, Index operand) {
  Use use;
  if (op != kNone) {
    use.op = record.ops[op].type->name;
    use.trace = record.ops[op].trace;
  }
  use.exact_trace = use.trace.python || use.trace.native;
  if (operand != kNone) {
    const Operand& tensor = record.operands[operand];
    use.address = tensor.data;
    use.dtype = tensor.dtype;
    use.shape = DimVector(record.sizesOf(tensor));
    // Only the first such op on the tensor has taken both stacks.
    const Index first =
        tensor.sighting != kNone ? record.sightings[tensor.sighting].op : kNone;
    if (first != kNone && !use.trace.native) {
      const Trace& earlier = record.ops[first].trace;
      use.trace = {
          use.trace.python ? use.trace.python : earlier.python, earlier.native};
    }
  }
  if (!use.trace.python && record.began_at.python) {
    use.trace.python = record.began_at.python;
    use.exact_trace = false;
  }
  return use;
}

Use Inputs::use(uint32_t index) const {
  const Access& access = accesses[index];
  const Node none;
  const Node& node = access.node != kNone ? record_->nodes[access.node] : none;
  Use use = useBy(*record_, node.op, access.operand);
  use.address = access.address;
  use.kernel = node.kernel;
  use.evidence = access.evidence;
  if (node.trace.python) {
    use.trace.python = node.trace.python;
    use.exact_trace = node.op != kNone;
  }
  return use;
}

WeakStorage Inputs::owner(uint32_t index) const {
  const Access& access = accesses[index];
  if (access.operand == kNone) {
    return std::nullopt;
  }
  const Operand& tensor = record_->operands[access.operand];
  const bool is_owner = tensor.sighting != kNone && tensor.owns_memory &&
      tensor.storage == access.block->address &&
      (access.block->memory != MemoryKind::Cached ||
       tensor.memory == MemoryKind::Cached);
  return is_owner ? record_->sightings[tensor.sighting].storage : std::nullopt;
}

void Inputs::locate(Access& access) {
  const Node& node = record_->nodes[access.node];
  const Operand* tensor =
      access.operand != kNone ? &record_->operands[access.operand] : nullptr;
  // An op's tensors were alive when it began.
  const Tick after =
      tensor != nullptr ? record_->ops[node.op].began : node.after;
  const Tick by = tensor != nullptr ? after : node.by;
  BlockPtr& block = access.block = table_.locate(access.address);
  if (block && block->memory == MemoryKind::Cached && block->born <= after) {
    return;
  }
  const BlockPtr now = std::exchange(block, nullptr);
  std::tie(block, access.is_ambiguous) =
      table_.during(record_->opened, access.address, after, by);
  const auto held_at = [&](Tick time) {
    return table_.during(record_->opened, access.address, time, time).first;
  };
  // A temporary must not hide an input that lay there before it.
  if (const BlockPtr first = access.is_ambiguous ? held_at(after) : nullptr;
      first && first->born < record_->opened) {
    block = first;
  }
  // The table hears late of other memory, and of a block that another thread
  // allocated as the capture began.
  if (!block && now && now->memory != MemoryKind::Segment &&
      (now->memory != MemoryKind::Cached ||
       (now->pool == kDefaultPool && held_at(now->born) != now))) {
    block = now;
  }
  // A word in a struct may be stale, so it does not count against a block that
  // had died by then.
  if (!block && (tensor != nullptr || access.evidence != Evidence::Field)) {
    block = table_.during(record_->opened, access.address, record_->opened, by)
                .first;
  }
  if (block) {
    return;
  }
  block = table_.segmentAt(access.address);
  const bool is_copied = access.evidence == Evidence::CopySource ||
      access.evidence == Evidence::Destination;
  // It was freed before the capture. Any other pointer may be a mere bound.
  if (block && block->pool == kDefaultPool &&
      (tensor != nullptr ? !tensor->owns_memory : is_copied)) {
    const Allocation range = tensor != nullptr
        ? Allocation{tensor->storage, tensor->storage_size, block->device}
        : Allocation{access.address, 1, block->device};
    BlockPtr& dead = found_freed_[range.address];
    block = dead = dead ? dead : table_.alreadyFreed(range);
  } else if (!block && tensor != nullptr && tensor->sighting != kNone) {
    const auto storage = record_->sightings[tensor->sighting].storage->lock();
    if (storage && addressOf(*storage) == tensor->storage) {
      block = watchStorage(table_, *storage, tensor->memory, kDefaultPool);
    }
  }
}

bool Inputs::isTemporary(const Block& block) const {
  if (block.memory == MemoryKind::Cached) {
    // One that lives on and has another stream may be another open capture's.
    return block.born > record_->opened && block.pool != kDefaultPool &&
        (block.died != 0 || has(record_->streams, block.stream));
  }
  // These are born unseen. One that has died already was a temporary, or a
  // wrapper around a library's memory for the length of one call.
  return block.died != 0 &&
      (block.memory == MemoryKind::Imported ||
       block.memory == MemoryKind::Pluggable);
}

void Inputs::sort(Index index) {
  const Access& access = accesses[index];
  const Node& node = record_->nodes[access.node];
  const BlockPtr& block = access.block;
  if (!block) {
    // ATen's and NCCL's other addresses are their libraries' own. A doubtful
    // use must not hide a later, certain one.
    if ((access.operand != kNone ||
         (record_->kindOf(node) != OpKind::Aten &&
          !spelling::mentions(node.kernel, spelling::kNcclKernels))) &&
        unknown_seen_.emplace(access.address, access.may_be_numbers).second) {
      unknown.push_back(index);
    }
  } else if (has(pools_, block->pool)) {
    return;
  } else if (
      access.evidence == Evidence::Workspace && block->pool != kDefaultPool) {
    // It carries nothing from one op to the next, so any memory will do that is
    // still a graph's. Newer releases clear it whenever a sibling graph dies.
    watchMapping(*block, index);
  } else if (isTemporary(*block)) {
    // No op showed its birth, so it may as well have been an input.
    if (block->memory != MemoryKind::Cached) {
      noteGap(
          "import-dropped",
          str("frees of ",
              toString(block->memory),
              " memory whose tensor died during the capture"),
          use(index).trace);
    }
  } else if (access.is_ambiguous) {
    noteGap(
        "reused-address",
        "what lay at an address that was reused while a kernel outside any op "
        "was launched",
        use(index).trace);
  } else if (block->memory != MemoryKind::Segment) {
    watched.add(block, index);
  }
}

void Inputs::watchMapping(const Allocation& range, Index access) {
  if (const BlockPtr mapping = table_.mappingOf(range)) {
    watched.add(mapping, access);
  }
}

// Freeing a temporary there is still normal, but releasing the pool is not.
void Inputs::watchOtherPools(const History& history) {
  std::vector<std::pair<Allocation, PoolId>> ranges;
  for (const auto& [address, lives] : history.lives()) {
    for (const BlockPtr& block : lives) {
      if (block->memory != MemoryKind::Cached || !isTemporary(*block) ||
          has(pools_, block->pool) || !has(record_->streams, block->stream)) {
        continue;
      }
      if (ranges.empty() || ranges.back().second != block->pool ||
          address >= ranges.back().first.end() + kBlockAlignment) {
        ranges.emplace_back(*block, block->pool);
      }
      Allocation& range = ranges.back().first;
      range.size = std::max(range.size, block->end() - range.address);
    }
  }
  for (const auto& [range, pool] : ranges) {
    accesses.push_back({range.address, kNone, kNone, Evidence::Allocation});
    watchMapping(range, endOf(accesses) - 1);
  }
}

History Inputs::collect(
    ArrayRef<PoolId> pools,
    ArrayRef<Allocation> workspaces) {
  pools_ = pools;
  accesses.reserve(record_->sightings.size());
  attribute(*record_, workspaces, [&](Access access) {
    const Operand* tensor =
        access.operand != kNone ? &record_->operands[access.operand] : nullptr;
    const bool is_cached =
        tensor != nullptr && tensor->memory == MemoryKind::Cached;
    const BlockPtr segment =
        is_cached ? nullptr : table_.segmentAt(access.address);
    const bool is_own = is_cached ? tensor->sighting == kNone
                                  : segment && segment->pool == record_->pool;
    if (is_own && !record_->is_detailed) {
      return false;
    }
    locate(access);
    const BlockPtr& block = access.block;
    const bool is_on_host = tensor != nullptr
        ? tensor->device.is_cpu()
        : !block || block->device.is_cpu();
    if (!access.may_be_numbers || !block || block->address == access.address) {
      accesses.push_back(std::move(access));
      if (!is_own) {
        sort(endOf(accesses) - 1);
      }
    }
    return is_on_host;
  });
  History history = table_.closeCapture(record_->opened);
  watchOtherPools(history);
  return history;
}

} // namespace c10::cuda::liveness
