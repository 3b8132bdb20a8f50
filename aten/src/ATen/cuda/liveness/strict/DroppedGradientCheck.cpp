#include <ATen/cuda/liveness/strict/Strict.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kDroppedGradient{
    "dropped-gradient",
    "set-to-none",
    "held a .grad that the graph computes, and was freed",
    "Each replay still writes the gradient there, but the optimizer no longer "
    "sees it. Do not set captured gradients to None: replay overwrites them."};

// The autograd node that fills a leaf's .grad.
constexpr std::string_view kAccumulateGrad = "torch::autograd::AccumulateGrad";

// The generations of the gradients that no graph reads. If one does, such as a
// captured optimizer step, then .grad is not needed.
struct UnreadGradients : ska::flat_hash_set<Tick> {};

// It costs a replay one flag.
class DroppedGradientCheck final : public Check {
 public:
  explicit DroppedGradientCheck(const CapturedGraph& graph) {
    const Record& record = graph.record;
    // By generation: the op that stored each gradient.
    std::map<Tick, Index> stored_by;
    for (Index op = 0; op < record.ops.size(); ++op) {
      if (const BlockPtr block = noteStoredGradient(graph, op)) {
        stored_by[block->born] = op;
      }
    }
    const Locked<UnreadGradients> unread;
    for (const Access& access : graph.inputs.accesses) {
      if (unread->empty() || !access.block ||
          unread->count(access.block->born) == 0) {
        continue;
      }
      const Node& node = record.nodes[access.node];
      const auto store = stored_by.find(access.block->born);
      const bool accumulates = autogradNodeOf(record, node.op) != nullptr &&
          (record.ops[node.op].type->name == "aten::copy_" ||
           record.ops[node.op].type->name == "aten::add_");
      if (!accumulates &&
          (store == stored_by.end() || node.ops_before > store->second)) {
        unread->erase(access.block->born);
      }
    }
  }

  ~DroppedGradientCheck() override {
    for (const Tick generation : stored_) {
      Locked<UnreadGradients>()->erase(generation);
    }
  }

  bool isNeeded() const override {
    return !stored_.empty();
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    if (question.for_replay && !gradients_.list.hasNewDeaths()) {
      return;
    }
    // A program that steps inside its graphs may well drop other gradients,
    // such as those that a generator's loss leaves in the discriminator.
    if (isAnyRead()) {
      gradients_.list.clear();
    }
    gradients_.list.appendDead(
        findings, question.for_replay, &kDroppedGradient);
  }

  void setDismissed(const std::set<uint64_t>& ids) override {
    gradients_.list.setDismissed(ids);
  }

 private:
  // AccumulateGrad keeps a new gradient by detaching it, or copies it.
  BlockPtr noteStoredGradient(const CapturedGraph& graph, Index index) {
    const Op& op = graph.record.ops[index];
    if ((op.type->name != "aten::detach" && op.type->name != "aten::copy_") ||
        op.operands.begin == op.operands.end) {
      return nullptr;
    }
    const Op* node = autogradNodeOf(graph.record, index);
    BlockPtr block = node != nullptr && node->type->name == kAccumulateGrad
        ? blockOf(graph, graph.record.operands[op.operands.begin], op.began)
        : nullptr;
    if (!isBornHere(graph.record, block) ||
        block->memory != MemoryKind::Cached) {
      return nullptr;
    }
    stored_.push_back(block->born);
    Locked<UnreadGradients>()->insert(block->born);
    if (block->died == 0) {
      Use use = useBy(graph.record, index, op.operands.begin);
      use.op = kAccumulateGrad;
      use.evidence = Evidence::Argument;
      use.exact_trace = false;
      gradients_.add(block, std::move(use));
    }
    return block;
  }

  bool isAnyRead() const {
    const Locked<UnreadGradients> unread;
    return std::any_of(stored_.begin(), stored_.end(), [&](Tick generation) {
      return unread->count(generation) == 0;
    });
  }

  std::vector<Tick> stored_;
  OwnWatchList gradients_;
};

const bool kDroppedGradientCheck = registerCheck(
    {kDroppedGradient.kind,
     "Deletion",
     kStrict,
     10,
     makeCheck<DroppedGradientCheck>});

} // namespace

} // namespace c10::cuda::liveness
