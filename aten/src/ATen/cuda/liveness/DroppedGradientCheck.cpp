#include <ATen/cuda/liveness/StrictCheck.h>

#include <c10/cuda/liveness/Lock.h>
#include <c10/cuda/liveness/StackStore.h>

#include <algorithm>

namespace at::cuda::liveness {
namespace {

constexpr Diagnosis kDroppedGradient{
    "dropped-gradient",
    "set-to-none",
    "held a .grad that the graph computes, and was freed",
    "Each replay still writes the gradient there, but the optimizer no longer "
    "sees it. Do not set captured gradients to None: replay overwrites them."};

// The generations of the gradients that no graph reads. If one does, such as a
// captured optimizer step, then .grad is not needed. Guarded by the StateLock.
ska::flat_hash_set<Tick>& unreadGradients() {
  static auto& generations = *new ska::flat_hash_set<Tick>();
  return generations;
}

class DroppedGradientCheck final : public StrictCheck {
 public:
  ~DroppedGradientCheck() override {
    StateLock lock;
    for (const auto& [block, use] : stored_) {
      unreadGradients().erase(block->born);
    }
  }

  // AccumulateGrad keeps a new gradient by detaching it, or copies it.
  void onOp(const Op& op) override {
    if (!op.stores_gradient || op.launch.arguments.empty() ||
        (op.name != "aten::detach" && op.name != "aten::copy_")) {
      return;
    }
    const TensorArgument& gradient = op.launch.arguments.front();
    BlockPtr block = Ledger::global().locate(gradient.data).block;
    if (!block || block->memory != MemoryKind::Cached || block->born < began_) {
      return;
    }
    Site site("torch::autograd::AccumulateGrad", /*exact=*/false, began_at_);
    Use use = site.use({gradient.data, Evidence::Argument, {}, &gradient});
    StateLock lock;
    unreadGradients().insert(block->born);
    stored_.emplace_back(std::move(block), std::move(use));
  }

  void onUse(const ObservedUse& use) override {
    const bool accumulates = use.op.in_backward &&
        (use.op.name == "aten::copy_" || use.op.name == "aten::add_");
    if (!accumulates && use.location.block) {
      StateLock lock;
      unreadGradients().erase(use.location.block->born);
    }
  }

  bool onCaptured(const CapturedGraph& /*graph*/) override {
    for (const auto& [block, use] : stored_) {
      if (block->died == 0) {
        gradients_.add(block, use);
      }
    }
    return !stored_.empty();
  }

  void collect(CUstream /*stream*/, std::vector<Finding>& findings) override {
    if (!gradients_.flag()) {
      return;
    }
    // A program that steps inside its graphs may well drop other gradients,
    // such as those that a generator's loss leaves in the discriminator.
    if (isAnyRead()) {
      gradients_.clear();
      gradients_.acknowledge(gradients_.deaths());
    }
    for (Finding& finding : gradients_.deadInputs()) {
      finding.diagnosis = &kDroppedGradient;
      findings.push_back(std::move(finding));
    }
  }

 private:
  bool isAnyRead() const {
    StateLock lock;
    return std::any_of(stored_.begin(), stored_.end(), [](const auto& stored) {
      return unreadGradients().count(stored.first->born) == 0;
    });
  }

  const Tick began_ = Ledger::global().now();
  const Stack* const began_at_ = captureTrace().python;
  std::vector<std::pair<BlockPtr, Use>> stored_;
  WatchList gradients_{Ledger::global()};
};

} // namespace

std::shared_ptr<StrictCheck> makeDroppedGradientCheck() {
  return std::make_shared<DroppedGradientCheck>();
}

} // namespace at::cuda::liveness
