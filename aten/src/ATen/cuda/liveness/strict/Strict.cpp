#include <ATen/cuda/liveness/strict/Strict.h>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <list>

struct CUgreenCtx_st;

namespace c10::cuda::liveness {

size_t sizeOf(const Use& use) {
  return use.dtype == ScalarType::Undefined
      ? 1
      : multiply_integers(use.shape) * elementSize(use.dtype);
}

static bool isInPrivatePool(const BlockPtr& block) {
  return block && block->memory == MemoryKind::Cached &&
      block->pool != kDefaultPool;
}

std::vector<BlockPtr> poolBirths(const CapturedGraph& graph) {
  std::vector<BlockPtr> births;
  for (const auto& [address, lives] : graph.history.lives()) {
    std::copy_if(
        lives.begin(),
        lives.end(),
        std::back_inserter(births),
        [&](auto& block) {
          return isInPrivatePool(block) && block->born > graph.record.opened;
        });
  }
  return births;
}

bool isBornHere(const Record& record, const BlockPtr& block) {
  return block && block->memory != MemoryKind::Segment &&
      block->born > record.opened &&
      (isInPrivatePool(block) || block->pool == record.pool);
}

BlockPtr blockOf(const CapturedGraph& graph, const Operand& tensor, Tick time) {
  BlockPtr live = AllocationTable::global().locate(tensor.data);
  if (live && live->memory != MemoryKind::Segment && live->born <= time) {
    return live;
  }
  return graph.history.during(tensor.data, time, time).first;
}

bool isWritten(const Record& record, const Access& access) {
  const Index op = access.node != kNone ? record.nodes[access.node].op : kNone;
  return access.evidence == Evidence::Destination ||
      (op != kNone && access.operand != kNone &&
       isOverwritten(record.ops[op], record.operands[access.operand]));
}

const Op* autogradNodeOf(const Record& record, Index op) {
  while (op != kNone && !record.ops[op].is_autograd_node) {
    op = record.ops[op].parent;
  }
  return op != kNone ? &record.ops[op] : nullptr;
}

std::vector<NodeUse> usesOfTemporaries(const CapturedGraph& graph) {
  const Record& record = graph.record;
  std::list<NodeUse> uses;
  for (Index i = 0; i < graph.inputs.accesses.size(); ++i) {
    const Access& access = graph.inputs.accesses[i];
    const Evidence evidence = access.evidence;
    // An argument may go unread.
    if (!isInPrivatePool(access.block) || evidence == Evidence::Workspace ||
        evidence == Evidence::Argument) {
      continue;
    }
    // A word in a struct may be stale, and one in an op a mere bound.
    const Node& node = record.nodes[access.node];
    if (access.operand != kNone ||
        (evidence != Evidence::Field && !access.may_be_numbers &&
         !access.is_ambiguous &&
         (record.kindOf(node) != OpKind::Aten ||
          access.block->born <= node.after))) {
      uses.push_back({access.node, access.block, graph.inputs.use(i)});
    }
  }
  // An op's nodes point at its results too, but those had no tensor yet.
  std::vector<bool> is_done(record.ops.size());
  for (Index node = endOf(record.nodes); node-- > 0;) {
    const Index index = record.nodes[node].op;
    if (record.kindOf(record.nodes[node]) == OpKind::NoOperator ||
        is_done[index]) {
      continue;
    }
    is_done[index] = true;
    const Op& op = record.ops[index];
    for (Index result = op.results.begin; result < op.results.end; ++result) {
      const BlockPtr block = blockOf(graph, record.operands[result], op.ended);
      if (isInPrivatePool(block) && block->born > op.began) {
        uses.push_back({node, block, useBy(record, index, result)});
        uses.back().use.evidence = Evidence::Destination;
      }
    }
  }
  uses.sort([](auto& left, auto& right) { return left.node < right.node; });
  return {uses.begin(), uses.end()};
}

// By their schemas these write a tensor, but not its memory.
static bool writesOnlyMetadata(const FunctionSchema& schema) {
  const auto op = Dispatcher::singleton().findSchema(schema.operator_name());
  return !op || op->hasTag(at::Tag::inplace_view) ||
      schema.name() == "aten::record_stream";
}

std::vector<Step> uncapturedSteps(const CapturedGraph& graph) {
  const Record& record = graph.record;
  std::vector<Step> steps;
  for (Index index = 0; index < record.ops.size(); ++index) {
    const Op& op = record.ops[index];
    if (op.is_captured) {
      continue;
    }
    const FunctionSchema& schema = *op.type->schema;
    Step& step = steps.emplace_back();
    const auto add = [&](Index i, bool is_result) {
      const Operand& tensor = record.operands[i];
      const BlockPtr block =
          blockOf(graph, tensor, is_result ? op.ended : op.began);
      const bool is_new =
          block && block->born > record.opened && block->pool == kDefaultPool;
      // A result that is older than its op is a view of an argument.
      if (tensor.memory != MemoryKind::Pageable && !tensor.is_empty &&
          (!is_result || (is_new && block->born > op.began))) {
        const bool is_written = is_result ||
            (schema.is_mutable({SchemaArgType::input, tensor.argument}) &&
             !writesOnlyMetadata(schema));
        step.push_back(
            {useBy(record, index, i),
             block,
             is_new,
             is_written && tensor.device.is_cuda()});
        step.back().use.evidence = Evidence::Argument;
      }
    };
    for (Index i = op.operands.begin; i < op.operands.end; ++i) {
      add(i, /*is_result=*/false);
    }
    for (Index i = op.results.begin; i < op.results.end; ++i) {
      add(i, /*is_result=*/true);
    }
  }
  return steps;
}

// Drivers 12.6 to 12.9 tell of a green context's stream only by the second
// call.
CUcontext contextOf(CUstream stream) {
  CUcontext context = nullptr;
  CUgreenCtx_st* green = nullptr;
  if (AT_DRIVER(cuStreamGetCtx, stream, &context) != CUDA_SUCCESS &&
      succeeded(
          AT_DRIVER(cuStreamGetCtx_v2, stream, &context, &green),
          "a context") &&
      green != nullptr) {
    succeeded(AT_DRIVER(cuCtxFromGreenCtx, &context, green), "a context");
  }
  return context;
}

SideCallGuard::SideCallGuard(CUcontext context) {
  CUcontext current = nullptr;
  AT_DRIVER(cuCtxGetCurrent, &current);
  pushed_ = current != context &&
      AT_DRIVER(cuCtxPushCurrent_v2, context) == CUDA_SUCCESS;
  AT_DRIVER(cuThreadExchangeStreamCaptureMode, &mode_);
}

SideCallGuard::~SideCallGuard() {
  AT_DRIVER(cuThreadExchangeStreamCaptureMode, &mode_);
  if (pushed_) {
    CUcontext context = nullptr;
    AT_DRIVER(cuCtxPopCurrent_v2, &context);
  }
}

} // namespace c10::cuda::liveness
