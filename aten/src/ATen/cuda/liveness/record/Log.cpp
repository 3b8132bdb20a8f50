#include <ATen/cuda/liveness/record/Log.h>

#include <ATen/cuda/liveness/record/Arguments.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Spellings.h>
#include <c10/cuda/liveness/Stacks.h>
#include <c10/util/thread_name.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

bool isAutogradsThread() {
  return getThreadName().rfind(spelling::kAutogradThread, 0) == 0;
}

// The caching allocator reports all frees but these, which can come before the
// capture ends. Ops other than a copy take pageable memory by value.
bool needsDeleterHook(const Operand& operand, const OpType& type) {
  return operand.memory != MemoryKind::Cached && operand.owns_memory &&
      (operand.memory != MemoryKind::Pageable || type.name == "aten::copy_");
}

// Null if the storage lies inside one of the caching allocator's blocks.
BlockPtr hookDeleter(const TensorImpl& part, MemoryKind memory, PoolId pool) {
  AllocationTable& table = AllocationTable::global();
  StorageImpl& storage = *part.unsafe_storage().unsafeGetStorageImpl();
  const BlockPtr around = table.locate(addressOf(storage));
  if (around && around->memory == MemoryKind::Cached) {
    return nullptr;
  }
  const bool in_segment = around && around->memory == MemoryKind::Segment;
  return watchStorage(table, storage, memory, in_segment ? around->pool : pool);
}

} // namespace

bool Log::mayIncludeThisThread() {
  const std::lock_guard lock(mutex_);
  const auto is_this = [](const Thread& thread) {
    return thread.id == std::this_thread::get_id();
  };
  return std::any_of(threads_.begin(), threads_.end(), is_this) ||
      isAutogradsThread();
}

Log::Thread& Log::thisThread() {
  for (Thread& thread : threads_) {
    if (thread.id == std::this_thread::get_id()) {
      return thread;
    }
  }
  const bool is_backward = isAutogradsThread();
  record_.has_backward |= is_backward;
  record_.has_several_threads |= threads_.size() > 1 || !is_backward;
  return threads_.emplace_back(Thread{std::this_thread::get_id()});
}

Log::Place& Log::placeOf(CUstream stream) {
  for (Place& place : places_) {
    if (place.stream == stream) {
      return place;
    }
  }
  if (stream != record_.streams[0]) {
    record_.streams.push_back(stream);
  }
  return places_.emplace_back(Place{stream});
}

void Log::addMark(Mark mark, std::unique_lock<std::mutex>& lock) {
  const auto& running = thisThread().running;
  mark.op = running.empty() ? kNone : running.back();
  mark.ops_before = endOf(record_.ops);
  const bool is_atens =
      mark.op != kNone && record_.ops[mark.op].kind == OpKind::Aten;
  const size_t position = marks_.size();
  marks_.push_back(std::move(mark));
  // The launch is over, but the line that comes next is near it.
  if (!is_atens) {
    lock.unlock();
    Trace trace = captureTrace(/*with_cpp=*/false);
    on_new_input_();
    lock.lock();
    marks_[position].trace = std::move(trace);
  }
}

bool Log::mark(CUstream stream, const CaptureInfo& info) {
  std::unique_lock lock(mutex_);
  if (is_closed_) {
    return false;
  }
  Place& place = placeOf(stream);
  const Tick now = AllocationTable::global().now();
  const Tick last = std::exchange(place.looked_at, now);
  if (place.frontier == info.frontier) {
    return false;
  }
  place.frontier = info.frontier;
  addMark(
      {info.frontier, kNone, listed_at_, last, now, info.id != capture_id_},
      lock);
  return true;
}

size_t Log::markWholeGraph(CUgraph graph) {
  std::unique_lock lock(mutex_);
  if (is_closed_ || record_.has_several_threads) {
    return listed_nodes_;
  }
  // The driver lists the oldest first. If it did not, we would mark some late.
  const std::vector<CUgraphNode> nodes = nodesOf(graph);
  const auto fresh =
      ArrayRef(nodes).slice(std::min(listed_nodes_, nodes.size()));
  const Tick now = AllocationTable::global().now();
  const Tick last = std::exchange(listed_at_, now);
  listed_nodes_ = nodes.size();
  if (!fresh.empty()) {
    addMark({{fresh.begin(), fresh.end()}, kNone, last, last, now}, lock);
  }
  return nodes.size();
}

bool Log::isInOwnPool(Address address) {
  if (const BlockPtr& known = segments_.containing(address);
      known && known->died == 0) {
    return known->pool == record_.pool;
  }
  const BlockPtr segment = AllocationTable::global().segmentAt(address);
  if (segment) {
    segments_.insert(segment);
  }
  return segment && segment->pool == record_.pool;
}

void Log::addOperand(const TensorImpl& part, uint16_t position, Index op) {
  Operand& operand =
      record_.operands.emplace_back(describeOperand(part, record_));
  const OpType& type = *record_.ops[op].type;
  operand.argument = position;
  if (operand.memory == MemoryKind::Cached ? isInOwnPool(operand.storage)
                                           : part.is_wrapped_number()) {
    return;
  }
  record_.ops[op].has_outside_memory = true;
  // The weak reference keeps any other storage from taking this one's address.
  const Storage& storage = part.unsafe_storage();
  const auto [sighting, is_new] = sightings_.emplace(
      SightingKey{
          operand.data, storage.unsafeGetStorageImpl(), type.name.data()},
      endOf(record_.sightings));
  operand.sighting = sighting->second;
  if (is_new) {
    record_.sightings.push_back({storage.getWeakStorageImpl(), op});
  }
  if (needsDeleterHook(operand, type)) {
    hookDeleter(
        part, operand.memory, pinnedPoolOf(*storage.unsafeGetStorageImpl()));
  }
}

void Log::addArgument(const IValue& value, uint16_t position, bool in_list) {
  const Index op = endOf(record_.ops) - 1;
  if (value.isTensor() && value.toTensor().defined()) {
    // A subclass can launch any kernel, on tensors that we cannot see.
    if (dispatchesToPython(*value.unsafeToTensorImpl())) {
      record_.ops[op].kind = OpKind::NoOperator;
    }
    forEachPart(value.toTensor(), [&](const TensorImpl& part) {
      addOperand(part, position, op);
    });
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      addArgument(item, position, /*in_list=*/true);
    }
  } else if (
      !value.isPtrType() || value.isComplexDouble() || value.isString() ||
      value.isGenerator()) {
    // Any other object could keep a tensor alive.
    record_.values.push_back({value, position, in_list});
  }
}

std::pair<Index, Op> Log::beginOp(
    const at::RecordFunction& function,
    const OpType& type,
    bool is_captured) {
  std::unique_lock lock(mutex_);
  if (is_closed_) {
    return {kNone, {}};
  }
  auto& running = thisThread().running;
  const Index index = endOf(record_.ops);
  const size_t sightings = record_.sightings.size();
  Op& op = record_.ops.emplace_back(Op{&type, type.kind, is_captured});
  op.is_autograd_node = function.scope() == at::RecordScope::BACKWARD_FUNCTION;
  op.parent = running.empty() ? kNone : running.back();
  op.operands.begin = endOf(record_.operands);
  op.values.begin = endOf(record_.values);
  const auto inputs =
      op.is_autograd_node ? ArrayRef<const IValue>() : inputsOf(function);
  for (size_t position = 0; position < inputs.size(); ++position) {
    addArgument(inputs[position], position, /*in_list=*/false);
  }
  op.operands.end = endOf(record_.operands);
  op.values.end = endOf(record_.values);
  op.began = AllocationTable::global().now();
  running.push_back(index);

  // An op's first call stands for all that use a library's workspace.
  const bool is_new = record_.sightings.size() > sightings ||
      (type.role == OpType::Role::MayLaunch &&
       types_seen_.insert(&type).second);
  if (op.parent != kNone && record_.ops[op.parent].kind == OpKind::Aten) {
    op.is_in_aten_op = true;
    op.trace.python = record_.ops[op.parent].trace.python;
  }
  if (is_new || (record_.is_detailed && !op.trace.python)) {
    lock.unlock();
    Trace trace = captureTrace(/*with_cpp=*/is_new);
    if (is_new) {
      on_new_input_();
    }
    lock.lock();
    if (is_closed_) {
      return {kNone, {}};
    }
    record_.ops[index].trace = std::move(trace);
  }
  return {index, record_.ops[index]};
}

void Log::addResult(const TensorImpl& part, Index index) {
  const Op& op = record_.ops[index];
  const Operand& result =
      record_.operands.emplace_back(describeOperand(part, record_));
  const auto passed = op.operands.of(record_.operands);
  const auto is_same = [&](const Operand& operand) {
    return operand.storage == result.storage;
  };
  // Only a result shows a birth outside the caching allocator. set_() returns a
  // storage that it was given, but not as a tensor.
  if (result.memory == MemoryKind::Cached ||
      result.memory == MemoryKind::Pageable ||
      result.memory == MemoryKind::Uncached || result.is_empty ||
      !op.is_captured || op.kind != OpKind::Aten ||
      op.type->name == "aten::set_" ||
      std::any_of(passed.begin(), passed.end(), is_same)) {
    return;
  }
  const BlockPtr block = hookDeleter(part, result.memory, record_.pool);
  // An inner op may have used it, before the op that made it returned.
  if (block && block->born > op.began) {
    AllocationTable::global().assignPool(*block, record_.pool);
  }
}

void Log::endOp(const at::RecordFunction& function, Index index) {
  const std::lock_guard lock(mutex_);
  if (is_closed_) {
    return;
  }
  // Another thread than its own can close a profiler range.
  for (auto& [id, running] : threads_) {
    running.erase(
        std::remove(running.begin(), running.end(), index), running.end());
  }
  Op& op = record_.ops[index];
  op.results.begin = endOf(record_.operands);
  for (const IValue& output : outputsOf(function)) {
    for (const IValue& item :
         output.isList() ? output.toListRef() : ArrayRef(output)) {
      if (item.isTensor()) {
        forEachPart(
            item.toTensor(), [&](auto& part) { addResult(part, index); });
      }
    }
  }
  op.results.end = endOf(record_.operands);
  op.ended = AllocationTable::global().now();
}

void Log::read(function_ref<void(ArrayRef<Mark>, Tick)> read) {
  const std::lock_guard lock(mutex_);
  read(marks_, listed_at_);
}

void Log::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
}

} // namespace c10::cuda::liveness
