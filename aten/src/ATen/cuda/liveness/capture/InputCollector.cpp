#include <ATen/cuda/liveness/capture/InputCollector.h>

#include <ATen/cuda/liveness/Spellings.h>
#include <c10/cuda/liveness/Coverage.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Names.h>
#include <c10/cuda/liveness/StackStore.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

// The caching allocator's. Blocks with a smaller gap are neighbours.
constexpr size_t kBlockAlignment = 512;

bool isLiveCachedBlock(const BlockPtr& block) {
  return block && block->memory == MemoryKind::Cached && block->died == 0;
}

bool contains(ArrayRef<void*> streams, const void* stream) {
  return std::find(streams.begin(), streams.end(), stream) != streams.end();
}

// Whether a tensor may own an address that the table does not know. Finding
// out is slow, and ATen's and NCCL's other addresses are their libraries' own.
bool mayHaveOwner(const Reference& reference, Launch::Kind kind) {
  if (reference.argument != nullptr) {
    return true;
  }
  return kind != Launch::Kind::AtenOp &&
      !spelling::mentions(reference.kernel, spelling::kNcclKernels);
}

} // namespace

std::string_view CallSite::op() {
  if (!std::exchange(interned_, true)) {
    op_ = internName(op_);
  }
  return op_;
}

Use CallSite::use(const Reference& reference, bool needs_cpp_stack) {
  if (!trace_ || (needs_cpp_stack && !has_cpp_stack_)) {
    if (snapshot_ != nullptr) {
      trace_ = snapshot_->trace;
    } else {
      trace_ = needs_cpp_stack ? captureTraceOfOp(op()) : captureTrace(false);
    }
    has_cpp_stack_ = needs_cpp_stack;
    has_new_stack_ = snapshot_ == nullptr;
  }
  if (trace_->python == nullptr && fallback_ != nullptr &&
      fallback_->python != nullptr) {
    trace_ = joinTraces(*trace_, *fallback_);
    exact_ = false;
  }
  Use use;
  use.address = reference.address;
  use.op = op();
  use.kernel = reference.kernel;
  use.trace = *trace_;
  use.evidence = reference.evidence;
  use.exact_trace = exact_;
  if (reference.argument != nullptr) {
    use.shape = reference.argument->shape;
    use.dtype = reference.argument->dtype;
  }
  return use;
}

InputCollector::InputCollector(
    AllocationTable& table,
    WatchList& inputs,
    PoolId pool,
    std::function<void()> on_new_input)
    : table_(table),
      inputs_(inputs),
      pool_(std::move(pool)),
      on_new_input_(std::move(on_new_input)),
      opened_(table.openCapture()) {}

InputCollector::~InputCollector() {
  table_.closeCapture(opened_);
}

bool InputCollector::isBornHere(
    const AllocationTable::Location& location) const {
  return location.block && location.block->memory != MemoryKind::Segment &&
      location.block->born > opened_ && location.pool != kDefaultPool &&
      (location.block->memory == MemoryKind::Cached || location.pool == pool_);
}

bool InputCollector::isAllocatedByGraph(Address address) {
  const std::lock_guard lock(mutex_);
  return graph_allocation_index_.containing(address) != nullptr;
}

bool InputCollector::isNew(Tick block, WatchList::UseKey use) {
  const std::lock_guard lock(mutex_);
  return seen_.insert(std::tuple_cat(std::tuple(block), use)).second;
}

bool InputCollector::isNewUse(
    const Block& block,
    const Reference& reference,
    CallSite& site) {
  const WatchList::UseKey use{
      reference.address, reference.kernel.data(), site.op().data()};
  const auto first = inputs_.firstUseOf(block);
  return !first || (*first != use && isNew(block.born, use));
}

BlockPtr InputCollector::watchArgument(
    const TensorArgument& argument,
    PoolId pool) {
  const auto storage = argument.handle ? argument.handle->lock() : nullptr;
  if (!storage || addressOf(*storage) != argument.storage.address) {
    return nullptr;
  }
  return watchStorage(table_, *storage, argument.memory, pool);
}

AllocationTable::Location InputCollector::place(
    const Reference& reference,
    Tick launched_after) {
  // A word in a struct may be stale, so it counts against a dead block only if
  // that block can have been alive at the launch.
  const TensorArgument* argument = reference.argument;
  const bool may_be_stale =
      reference.evidence == Evidence::Field && argument == nullptr;
  AllocationTable::Location location =
      table_.locate(reference.address, may_be_stale ? launched_after : opened_);
  if (isLiveCachedBlock(location.block)) {
    return location;
  }
  if (isAllocatedByGraph(reference.address)) {
    return {nullptr, pool_};
  }
  const bool in_segment =
      location.block && location.block->memory == MemoryKind::Segment;
  // Then it was freed before the capture, unless the pointer is a mere bound.
  const bool in_free_memory = in_segment && location.pool == kDefaultPool;
  if (argument == nullptr) {
    const bool is_operand = reference.evidence == Evidence::CopySource ||
        reference.evidence == Evidence::Destination;
    return in_free_memory && is_operand
        ? AllocationTable::Location{table_.alreadyFreed(
              {reference.address, 1, location.block->device})}
        : location;
  }
  if (in_free_memory) {
    return argument->owns_memory
        ? location
        : AllocationTable::Location{table_.alreadyFreed(argument->storage)};
  }
  const bool known = location.block && !in_segment && location.block->died == 0;
  if (!known) {
    const PoolId pool = in_segment ? location.pool : kDefaultPool;
    if (BlockPtr block = watchArgument(*argument, pool)) {
      return {std::move(block), pool};
    }
  }
  return location;
}

LaunchSnapshot InputCollector::snapshot(const Launch& launch, bool is_copy) {
  LaunchSnapshot result{captureTrace(), table_.now(), {}};
  for (const TensorArgument& argument : launch.arguments) {
    // Other ops take such a tensor by value.
    if (is_copy || argument.memory != MemoryKind::Pageable) {
      result.arguments.emplace(
          argument.data,
          place({argument.data, Evidence::Argument, {}, &argument}, opened_));
    }
  }
  return result;
}

AllocationTable::Location InputCollector::placeAsAtLaunch(
    const Reference& reference,
    const LaunchSnapshot& snapshot,
    Tick launched_after) {
  const auto noted = snapshot.arguments.find(reference.address);
  if (noted != snapshot.arguments.end() &&
      !isAllocatedByGraph(reference.address)) {
    return noted->second;
  }
  AllocationTable::Location location = place(reference, launched_after);
  if (isLiveCachedBlock(location.block) && location.pool == kDefaultPool &&
      location.block->born > snapshot.time) {
    noteGap(
        "reused-address",
        "what lay at an address that was reused during a capture on several "
        "threads",
        snapshot.trace);
    return {table_.segmentAt(reference.address)};
  }
  return location;
}

AllocationTable::Location InputCollector::record(
    const Reference& reference,
    Launch::Kind kind,
    CallSite& site,
    Tick launched_after) {
  AllocationTable::Location location = site.snapshot() != nullptr
      ? placeAsAtLaunch(reference, *site.snapshot(), launched_after)
      : place(reference, launched_after);
  const BlockPtr& block = location.block;
  const TensorArgument* argument = reference.argument;
  if (reference.may_be_numbers && block &&
      block->address != reference.address) {
    return {};
  }
  if (location.pool == pool_) {
    return location;
  }
  if (!block) {
    // A doubtful use must not hide a later, certain one.
    const Tick no_block = reference.may_be_numbers ? ~Tick{0} : 0;
    if (mayHaveOwner(reference, kind) &&
        isNew(no_block, {reference.address, nullptr, nullptr})) {
      UnknownAddress unknown{site.use(reference), reference.may_be_numbers};
      const std::lock_guard lock(mutex_);
      leftovers_.unknown.push_back(std::move(unknown));
    }
  } else if (
      reference.evidence == Evidence::Workspace &&
      location.pool != kDefaultPool) {
    // It carries nothing from one op to the next, so any memory will do that is
    // still a graph's. Newer releases clear it whenever a sibling graph dies.
    watchMapping(*block, reference, site);
  } else if (
      block->memory != MemoryKind::Segment &&
      isNewUse(*block, reference, site)) {
    const bool is_owner = argument != nullptr && argument->owns_memory &&
        argument->storage.address == block->address &&
        (block->memory != MemoryKind::Cached ||
         argument->memory == MemoryKind::Cached);
    inputs_.add(
        block,
        site.use(reference),
        is_owner ? argument->handle : WeakStorage());
    // It looks at the callers on the thread's stack.
    if (site.takeNewStack()) {
      on_new_input_();
    }
  }
  return location;
}

void InputCollector::bornInCapture(const TensorArgument& output) {
  if (isAllocatedByGraph(output.data) ||
      isLiveCachedBlock(table_.locate(output.data).block)) {
    return;
  }
  const BlockPtr block = watchArgument(output, pool_);
  // An inner op may have used it, before the op that made it returned.
  if (block && block->born > opened_) {
    table_.assignPool(*block, pool_);
  }
}

void InputCollector::filledOnHost(const TensorArgument& pinned) {
  const std::lock_guard lock(mutex_);
  filled_on_host_.insert(pinned.storage.address);
}

void InputCollector::allocatedByGraph(const Allocation& allocation) {
  const std::lock_guard lock(mutex_);
  leftovers_.graph_allocations.push_back(allocation);
  graph_allocation_index_.insert(
      std::make_shared<Block>(allocation, MemoryKind::Segment, pool_, opened_));
}

void InputCollector::watchMapping(
    const Allocation& range,
    const Reference& why,
    CallSite& site) {
  const BlockPtr mapping = table_.mappingOf(range);
  if (mapping && isNew(mapping->born, {})) {
    inputs_.add(mapping, site.use(why));
  }
}

// Freeing a temporary there is still normal, but releasing the pool is not.
void InputCollector::watchOtherPools(ArrayRef<void*> streams, CallSite& site) {
  std::vector<const Block*> blocks;
  for (const BlockPtr& block : leftovers_.births) {
    if (block->pool != pool_ && contains(streams, block->stream)) {
      blocks.push_back(block.get());
    }
  }
  std::sort(blocks.begin(), blocks.end(), [](auto* left, auto* right) {
    return left->address < right->address;
  });
  for (auto next = blocks.begin(); next != blocks.end();) {
    const Block& first = **next;
    Allocation range{first.address, first.size, first.device, first.stream};
    for (; next != blocks.end() && (*next)->pool == first.pool &&
         (*next)->address < range.end() + kBlockAlignment;
         ++next) {
      range.size = std::max(range.size, (*next)->end() - range.address);
    }
    watchMapping(range, {range.address, Evidence::Allocation}, site);
  }
}

// Their memory may live on with its library, which will not report its free.
void InputCollector::noteDeadImports() {
  std::vector<Finding> dead;
  inputs_.appendDead(dead, /*only_new=*/true);
  for (const Finding& each : dead) {
    if (each.input.memory == MemoryKind::Imported) {
      noteGap(
          "import-dropped",
          "frees of imported memory whose tensor died during the capture",
          each.input.uses.front().trace);
    }
  }
}

InputCollector::Leftovers InputCollector::finish(
    ArrayRef<void*> streams,
    CallSite& site) {
  leftovers_.births = table_.takePoolBirths(opened_);
  watchOtherPools(streams, site);
  noteDeadImports();
  inputs_.dropUnusualIf([&](const Block& block) {
    // These are born unseen. One that has died already was a temporary, or a
    // wrapper around a library's memory for the length of one call.
    const bool born_unseen = block.memory == MemoryKind::Imported ||
        block.memory == MemoryKind::Pluggable ||
        filled_on_host_.count(block.address) != 0;
    // One that lives on and has another stream may be another open capture's.
    const bool is_temporary = block.memory == MemoryKind::Cached &&
        block.born > opened_ && block.pool != kDefaultPool &&
        (block.died != 0 || contains(streams, block.stream));
    return (born_unseen && block.died != 0) || block.pool == pool_ ||
        is_temporary;
  });
  const std::lock_guard lock(mutex_);
  return std::move(leftovers_);
}

} // namespace c10::cuda::liveness
