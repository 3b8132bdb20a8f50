#include <ATen/cuda/liveness/checks/Check.h>

#include <ATen/cuda/liveness/Spellings.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kDroppedGradient{
    "dropped-gradient",
    "set-to-none",
    "held a .grad that the graph computes, and was freed",
    "Each replay still writes the gradient there, but the optimizer no longer "
    "sees it. Do not set captured gradients to None: replay overwrites them."};

// The generations of the gradients that no graph reads. If one does, such as a
// captured optimizer step, then .grad is not needed.
struct UnreadGradients : ska::flat_hash_set<Tick> {};

// It costs a replay one flag.
class DroppedGradientCheck final : public Check {
 public:
  explicit DroppedGradientCheck(const CapturedGraph& graph) {
    for (const Step& step : graph.record.steps) {
      if (step.startsOp()) {
        noteStoredGradient(step);
      } else if (
          !step.op.in_backward ||
          (step.op.name != "aten::copy_" && step.op.name != "aten::add_")) {
        noteReads(step);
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
    if (question.for_replay && !gradients_.hasNewDeaths()) {
      return;
    }
    // A program that steps inside its graphs may well drop other gradients,
    // such as those that a generator's loss leaves in the discriminator.
    if (isAnyRead()) {
      gradients_.clear();
    }
    gradients_.appendDead(findings, question.for_replay, &kDroppedGradient);
  }

  void setDismissed(const std::set<uint64_t>& ids) override {
    gradients_.setDismissed(ids);
  }

 private:
  // AccumulateGrad keeps a new gradient by detaching it, or copies it.
  void noteStoredGradient(const Step& step) {
    if (!step.op.stores_gradient || step.operands.empty() ||
        (step.op.name != "aten::detach" && step.op.name != "aten::copy_")) {
      return;
    }
    const Operand& gradient = step.operands.front();
    const BlockPtr& block = gradient.block;
    if (!gradient.born_in_capture || block->memory != MemoryKind::Cached) {
      return;
    }
    stored_.push_back(block->born);
    Locked<UnreadGradients>()->insert(block->born);
    if (block->died == 0) {
      Use use = gradient.use;
      use.op = spelling::kAccumulateGrad;
      use.exact_trace = false;
      gradients_.add(block, std::move(use));
    }
  }

  static void noteReads(const Step& step) {
    const Locked<UnreadGradients> unread;
    for (const Operand& operand : step.operands) {
      if (operand.block) {
        unread->erase(operand.block->born);
      }
    }
  }

  bool isAnyRead() const {
    const Locked<UnreadGradients> unread;
    return std::any_of(stored_.begin(), stored_.end(), [&](Tick generation) {
      return unread->count(generation) == 0;
    });
  }

  std::vector<Tick> stored_;
  WatchList gradients_{AllocationTable::global()};
};

} // namespace

extern const CheckType kDroppedGradientCheck{
    kDroppedGradient.kind,
    "Deletion",
    /*strict_only=*/true,
    makeCheck<DroppedGradientCheck>};

} // namespace c10::cuda::liveness
