#include <ATen/cuda/liveness/stepping/Plan.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

// Those on the host may be gone by a replay.
bool isViewable(const Operand& tensor) {
  return tensor.device.is_cuda() && !tensor.is_empty &&
      !isQIntType(tensor.dtype);
}

View viewOf(const Record& record, const Operand& tensor) {
  const IntArrayRef layout = tensor.layout.of(record.numbers);
  return {
      tensor.data,
      tensor.device,
      tensor.dtype,
      DimVector(record.sizesOf(tensor)),
      DimVector(layout.slice(layout.size() / 2))};
}

View argumentOf(const Record& record, const Op& op, const Operand& tensor) {
  View view = viewOf(record, tensor);
  const auto& schema = op.type->schema;
  if (schema && tensor.argument < schema->arguments().size()) {
    view.argument = schema->arguments()[tensor.argument].name();
  }
  return view;
}

struct Views {
  void addUnlessAtSameAddress(View view) {
    if (addresses.insert(view.data).second) {
      all.push_back(std::move(view));
    }
  }

  std::vector<View> all;
  ska::flat_hash_set<Address> addresses;
};

class Planner {
 public:
  Planner(const CapturedGraph& graph, const Sights& sights)
      : graph_(graph),
        record_(graph.record),
        sights_(sights),
        accesses_(record_.nodes.size()) {
    for (const Access& access : graph.inputs.accesses) {
      if (access.node != kNone && access.evidence != Evidence::Workspace) {
        accesses_[access.node].push_back(&access);
      }
    }
    for (const Op& op : record_.ops) {
      noteTypes(op.operands, op.began);
      noteTypes(op.results, op.ended);
    }
  }

  std::vector<ReplayStep> plan() {
    std::vector<ReplayStep> steps = group();
    // An op's results are there only after the last node of all that it calls.
    std::vector<const ReplayStep*> last(record_.ops.size());
    for (const ReplayStep& step : steps) {
      for (Index op = record_.nodes[step.nodes.back()].op; op != kNone;
           op = record_.ops[op].parent) {
        last[op] = &step;
      }
    }
    for (ReplayStep& step : steps) {
      place(step);
      step.ends_op = step.op != kNone && last[step.op] == &step;
      addTensors(step);
    }
    addBirths(steps);
    return steps;
  }

 private:
  BlockPtr blockAt(Address address, Tick time) const {
    const BlockPtr block = graph_.history.during(address, time, time).first;
    return block ? block : AllocationTable::global().locate(address);
  }

  bool isTemporary(const BlockPtr& block) const {
    return block && block->memory == MemoryKind::Cached &&
        block->pool == record_.pool && block->born > record_.opened;
  }

  void noteTypes(Range tensors, Tick time) {
    for (const Operand& tensor : tensors.of(record_.operands)) {
      if (isViewable(tensor)) {
        seen_.emplace(
            std::pair(blockAt(tensor.data, time).get(), tensor.data), &tensor);
      }
    }
  }

  // A node that addresses no memory, such as an event, joins a step beside it.
  std::vector<ReplayStep> group() const {
    ska::flat_hash_map<const void*, SmallVector<Index, 1>> nodes;
    for (Index i = 0; i < record_.nodes.size(); ++i) {
      nodes[record_.nodes[i].handle].push_back(i);
    }
    std::vector<ReplayStep> steps;
    for (Index piece = 0; piece < record_.handles.size(); ++piece) {
      const auto& its = nodes[record_.handles[piece]];
      if (!its.empty()) {
        const Node& node = record_.nodes[its[0]];
        const Index op = record_.kindOf(node) == OpKind::NoOperator
            ? kNone
            : rootOf(record_, node.op);
        if (steps.empty() || op == kNone || op != steps.back().op) {
          steps.push_back({{steps.empty() ? 0 : piece}, {}, op});
        }
        auto& all = steps.back().nodes;
        all.insert(all.end(), its.begin(), its.end());
      }
      if (!steps.empty()) {
        steps.back().pieces.end = piece + 1;
      }
    }
    return steps;
  }

  void place(ReplayStep& step) const {
    const Node& node = record_.nodes[step.nodes[0]];
    Use& use = step.place = useBy(record_, step.op, kNone);
    use.kernel = node.kernel;
    if (step.op == kNone && node.trace.python) {
      use.trace = node.trace;
    }
    for (Index op = node.op; op != kNone && step.backward.empty();
         op = record_.ops[op].parent) {
      if (record_.ops[op].is_autograd_node) {
        step.backward = record_.ops[op].type->name;
        const auto forward = sights_.forwards.find(op);
        if (forward != sights_.forwards.end() && !use.exact_trace) {
          use.trace = forward->second;
        }
      }
    }
  }

  std::optional<View> viewFor(const Access& access) const {
    const Node& node = record_.nodes[access.node];
    // An owner that was found later is no argument, and has no strides.
    if (node.op != kNone &&
        access.operand < record_.ops[node.op].operands.end) {
      const Operand& tensor = record_.operands[access.operand];
      return isViewable(tensor)
          ? std::optional(argumentOf(record_, record_.ops[node.op], tensor))
          : std::nullopt;
    }
    const auto given = sights_.tensors.find({node.by, access.address});
    if (given != sights_.tensors.end()) {
      return given->second;
    }
    const BlockPtr& block = access.block;
    if (!block || block->memory == MemoryKind::Segment ||
        !block->device.is_cuda() || access.is_ambiguous) {
      return std::nullopt;
    }
    for (const Address start : {access.address, block->address}) {
      if (const auto seen = seen_.find({block.get(), start});
          seen != seen_.end()) {
        return viewOf(record_, *seen->second);
      }
    }
    View bytes{block->address, block->device};
    bytes.sizes = {static_cast<int64_t>(block->size)};
    bytes.strides = {1};
    bytes.is_typed = false;
    return bytes;
  }

  void addTensors(ReplayStep& step) {
    Views given;
    // The graph keeps an argument alive only if a node uses it.
    ska::flat_hash_set<Address> used;
    std::vector<const Block*> touched;
    bool is_blank = true;
    for (const Index node : step.nodes) {
      const bool fills = sights_.blank_fills.count(record_.nodes[node].op) != 0;
      step.has_blank_fill |= fills;
      is_blank &= fills;
      for (const Access* access : accesses_[node]) {
        touched.push_back(access->block.get());
        if (access->operand != kNone) {
          used.insert(record_.operands[access->operand].storage);
        }
        if (auto view = step.ends_op ? std::nullopt : viewFor(*access)) {
          view->is_fresh = isUntouched(access->block);
          given.addUnlessAtSameAddress(std::move(*view));
        }
      }
    }
    step.outputs = std::move(given.all);
    if (step.ends_op) {
      const Op& op = record_.ops[step.op];
      Views inputs;
      ska::flat_hash_set<Address> overwritten;
      for (const Operand& tensor : op.operands.of(record_.operands)) {
        if (isOverwritten(op, tensor)) {
          overwritten.insert(tensor.data);
        } else if (
            (isViewable(tensor) ||
             (tensor.memory == MemoryKind::Pinned && !tensor.is_empty)) &&
            used.count(tensor.storage) != 0) {
          inputs.addresses.insert(tensor.data);
          inputs.all.push_back(argumentOf(record_, op, tensor));
        }
      }
      step.outputs = outputsOf(record_, step.op);
      for (View& view : step.outputs) {
        const BlockPtr block = blockAt(view.data, op.ended);
        touched.push_back(block.get());
        view.is_fresh = inputs.addresses.count(view.data) == 0 &&
            (overwritten.count(view.data) != 0 || isUntouched(block));
      }
      step.inputs = std::move(inputs.all);
    }
    if (!is_blank) {
      touched_.insert(touched.begin(), touched.end());
    }
  }

  bool isUntouched(const BlockPtr& block) const {
    return isTemporary(block) && touched_.count(block.get()) == 0;
  }

  // A block belongs to the first step that may have been added after its birth,
  // unless that step may still need what lay there before.
  void addBirths(std::vector<ReplayStep>& steps) const {
    std::vector<Tick> latest;
    for (const ReplayStep& step : steps) {
      const Tick by = record_.nodes[step.nodes.back()].by;
      latest.push_back(std::max(by, latest.empty() ? 0 : latest.back()));
    }
    std::vector<BlockPtr> blocks;
    for (const auto& [address, lives] : graph_.history.lives()) {
      blocks.insert(blocks.end(), lives.begin(), lives.end());
    }
    std::sort(blocks.begin(), blocks.end(), [](auto& left, auto& right) {
      return left->born < right->born;
    });
    // From each address on, when the last block there died.
    std::map<Address, Tick> deaths{{0, 0}};
    const auto split = [&](Address at) {
      return deaths.emplace(at, std::prev(deaths.upper_bound(at))->second)
          .first;
    };
    for (const BlockPtr& block : blocks) {
      const auto begin = split(block->address);
      const auto end = split(block->end());
      Tick freed = 0;
      for (auto next = begin; next != end; ++next) {
        freed = std::max(freed, next->second);
      }
      deaths.erase(std::next(begin), end);
      begin->second = block->died;
      const size_t first =
          std::lower_bound(latest.begin(), latest.end(), block->born) -
          latest.begin();
      if (isTemporary(block) && touched_.count(block.get()) != 0 &&
          first < steps.size() &&
          freed <= record_.nodes[steps[first].nodes[0]].after) {
        steps[first].births.push_back(block);
      }
    }
  }

  const CapturedGraph& graph_;
  const Record& record_;
  const Sights& sights_;
  std::vector<SmallVector<const Access*, 4>> accesses_;
  // The first tensor that any op had at each address of each block.
  std::map<std::pair<const Block*, Address>, const Operand*> seen_;
  ska::flat_hash_set<const Block*> touched_;
};

} // namespace

Index rootOf(const Record& record, Index op) {
  while (record.ops[op].kind == OpKind::Aten && record.ops[op].is_in_aten_op) {
    op = record.ops[op].parent;
  }
  return op;
}

bool writesArgument(const OpType& type, size_t argument) {
  const AliasInfo* alias =
      type.schema && argument < type.schema->arguments().size()
      ? type.schema->arguments()[argument].alias_info()
      : nullptr;
  return alias != nullptr && alias->isWrite();
}

std::vector<View> outputsOf(const Record& record, Index index) {
  const Op& op = record.ops[index];
  Views views;
  for (const Operand& tensor : op.results.of(record.operands)) {
    if (isViewable(tensor)) {
      views.addUnlessAtSameAddress(viewOf(record, tensor));
    }
  }
  for (const Operand& tensor : op.operands.of(record.operands)) {
    if (isViewable(tensor) && writesArgument(*op.type, tensor.argument)) {
      views.addUnlessAtSameAddress(argumentOf(record, op, tensor));
    }
  }
  return std::move(views.all);
}

std::vector<ReplayStep> planSteps(
    const CapturedGraph& graph,
    const Sights& sights) {
  return Planner(graph, sights).plan();
}

} // namespace c10::cuda::liveness
