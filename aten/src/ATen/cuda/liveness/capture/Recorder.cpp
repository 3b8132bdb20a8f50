#include <ATen/cuda/liveness/capture/Recorder.h>

#include <ATen/cuda/liveness/capture/Arguments.h>
#include <c10/cuda/liveness/Names.h>

#include <atomic>

namespace c10::cuda::liveness {
namespace {

std::atomic<uint64_t> recorders{0};
// How many recorders had been made when the last such op ran.
std::atomic<uint64_t> at_allocating_op{0};
std::atomic<uint64_t> at_other_op{0};

// It seldom writes, since every op comes here.
void stamp(std::atomic<uint64_t>& at) {
  for (uint64_t old = at; old < recorders;) {
    if (at.compare_exchange_weak(old, recorders)) {
      break;
    }
  }
}

Step stepOf(const Op& op) {
  return {
      {internName(op.name), op.in_backward, op.stores_gradient},
      op.launch.kind};
}

bool isTemporary(const AllocationTable::Location& location) {
  return location.block && location.block->memory == MemoryKind::Cached &&
      location.pool != kDefaultPool;
}

} // namespace

Recorder::Recorder(const InputCollector& collector, const Trace& began_at)
    : collector_(collector), began_at_(began_at), number_(++recorders) {}

void Recorder::noteOp(const AtenOp* op, at::RecordScope scope) {
  if (op != nullptr && op->role == OpRole::OnlyAllocates) {
    stamp(at_allocating_op);
  } else if (
      op != nullptr ? op->role != OpRole::CallsAllocation
                    : scope == at::RecordScope::BACKWARD_FUNCTION) {
    stamp(at_other_op);
  }
}

Operand Recorder::operandOf(const Located& located, CallSite& site) const {
  const auto& [reference, location] = located;
  return {
      site.use(reference, /*needs_cpp_stack=*/!collector_.isBornHere(location)),
      location.block,
      location.pool,
      collector_.isBornHere(location),
      reference.evidence == Evidence::Destination ||
          (reference.argument != nullptr && reference.argument->overwritten)};
}

void Recorder::startOp(const Op& op) {
  if (!op.stores_gradient) {
    return;
  }
  Step step = stepOf(op);
  CallSite site(op.name, /*exact=*/true, &began_at_);
  for (const TensorArgument& tensor : op.launch.arguments) {
    if (tensor.memory != MemoryKind::Pageable) {
      step.operands.push_back(operandOf(
          {{tensor.data, Evidence::Argument, {}, &tensor},
           AllocationTable::global().locate(tensor.data)},
          site));
    }
  }
  const std::lock_guard lock(mutex_);
  record_.steps.push_back(std::move(step));
}

void Recorder::endOp(const Op& op, ArrayRef<IValue> outputs) {
  CallSite site =
      op.site.value_or(CallSite(op.name, /*exact=*/true, &began_at_));
  if (op.last_node != nullptr) {
    addResults(op, outputs, site);
  } else {
    addEarlyDevices(op);
  }
  // A copy reads its source anew at each replay. Another library's op may only
  // branch on a number, and its program keep a graph for each branch.
  if (op.launch.kind == Launch::Kind::AtenOp && !op.launch.uploaded &&
      op.name != "aten::copy_" &&
      (op.last_node != nullptr ||
       (op.callee_launched && op.callee_read_number))) {
    addCpuNumbers(op, site);
  }
}

// An op's nodes point at its results too, but those had no tensor yet.
void Recorder::addResults(
    const Op& op,
    ArrayRef<IValue> outputs,
    CallSite& site) {
  SmallVector<TensorArgument, 2> results;
  appendResults(outputs, op.launch, results);
  for (const TensorArgument& result : results) {
    const auto location = AllocationTable::global().locate(result.data);
    if (isTemporary(location) && !result.unread) {
      Operand operand = operandOf(
          {{result.data, Evidence::Destination, {}, &result}, location}, site);
      const std::lock_guard lock(mutex_);
      record_.node_uses.push_back(
          {op.last_node, location.block, std::move(operand.use)});
    }
  }
}

void Recorder::addEarlyDevices(const Op& op) {
  const std::lock_guard lock(mutex_);
  for (const TensorArgument& tensor : op.launch.arguments) {
    if (record_.steps.empty() && tensor.storage.device.is_cuda()) {
      record_.early_devices.insert(tensor.storage.device.index());
    }
  }
}

void Recorder::addCpuNumbers(const Op& op, CallSite& site) {
  for (const TensorArgument& tensor : op.launch.arguments) {
    if (!tensor.storage.device.is_cpu() || !tensor.handle ||
        multiply_integers(tensor.shape) != 1) {
      continue;
    }
    // A kernel can be passed the address of a pinned tensor.
    const bool by_value =
        tensor.memory == MemoryKind::Pageable || tensor.shape.empty();
    const size_t offset = tensor.data - tensor.storage.address;
    const size_t size = elementSize(tensor.dtype);
    const auto storage = tensor.handle->lock();
    if (by_value && storage && offset + size <= storage->nbytes()) {
      CpuNumber number{
          site.use(
              {tensor.data, Evidence::Argument, {}, &tensor},
              /*needs_cpp_stack=*/false),
          *tensor.handle,
          offset,
          {static_cast<const char*>(storage->data()) + offset, size}};
      const std::lock_guard lock(mutex_);
      record_.cpu_numbers.push_back(std::move(number));
    }
  }
}

size_t Recorder::reserveStep() {
  const std::lock_guard lock(mutex_);
  record_.steps.emplace_back();
  return record_.steps.size() - 1;
}

void Recorder::addNodes(
    const Op& op,
    ArrayRef<Node> nodes,
    ArrayRef<Located> uses,
    CallSite& site,
    Tick launched_after,
    size_t step) {
  Step added = stepOf(op);
  for (const Node& node : nodes) {
    added.kernels.push_back(node.kernel);
  }
  added.operands.reserve(uses.size());
  for (const Located& located : uses) {
    added.operands.push_back(operandOf(located, site));
  }
  if (op.launch.kind != Launch::Kind::NoOp) {
    added.trace = site.use({}, /*needs_cpp_stack=*/false).trace;
  }
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < uses.size(); ++i) {
    const auto& [reference, location] = uses[i];
    const Evidence evidence = reference.evidence;
    // A word in a struct may be stale, and an argument may go unread.
    if (isTemporary(location) && evidence != Evidence::Workspace &&
        evidence != Evidence::Argument &&
        (reference.argument != nullptr ||
         (evidence != Evidence::Field && !reference.may_be_numbers &&
          location.block->born <= launched_after))) {
      record_.node_uses.push_back(
          {reference.node, location.block, added.operands[i].use});
    }
  }
  // Unless the capture has ended meanwhile.
  if (step < record_.steps.size()) {
    record_.steps[step] = std::move(added);
  }
}

void Recorder::addUncaptured(Step step) {
  const std::lock_guard lock(mutex_);
  record_.uncaptured.push_back(std::move(step));
}

CaptureRecord Recorder::finish(size_t nodes, Edges edges) {
  const std::lock_guard lock(mutex_);
  record_.began_at = began_at_;
  record_.nodes = nodes;
  record_.ran_allocating_op = at_allocating_op >= number_;
  record_.ran_other_op = at_other_op >= number_;
  record_.edges = std::move(edges);
  return std::exchange(record_, {});
}

} // namespace c10::cuda::liveness
