#include <ATen/cuda/liveness/strict/Strict.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/cuda/liveness/names/Modules.h>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kOverwrittenGradient{
    "overwritten-gradient",
    "graphs-own-buffer",
    "is both a .grad and the buffer that this graph computes the next gradient "
    "in, so backward would add that gradient to itself",
    "Autograd kept the graph's buffer as .grad. Set the gradients to None "
    "between steps. To accumulate them, give each parameter a .grad of its own "
    "first, as in p.grad = torch.zeros_like(p)."};

// The autograd node that replays the backward graph of make_graphed_callables.
constexpr std::string_view kGraphedBackward = "GraphedBackward";

// autograd.grad() takes a leaf's gradient, and does not run its node.
bool willRun(torch::autograd::Node* node) {
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  if (plan == nullptr || plan->empty()) {
    return true;
  }
  const auto entry = plan->find(node);
  return entry != plan->end() && entry->second.needed_;
}

// For the backward graph of make_graphed_callables. It costs a replay the
// address of each gradient.
class OverwrittenGradientCheck final : public Check {
 public:
  explicit OverwrittenGradientCheck(const CapturedGraph& graph) {
    has_backward_ = graph.record.has_backward;
    for (const BlockPtr& block : poolBirths(graph)) {
      if (has_backward_ && block->died == 0) {
        outputs_.insert(block);
      }
    }
    capture_.trace = graph.record.began_at;
    capture_.evidence = Evidence::Destination;
    capture_.exact_trace = false;
  }

  bool isNeeded() const override {
    return has_backward_;
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    const auto node = torch::autograd::get_current_node();
    // Other functions may use such a .grad on purpose, and return None.
    if (!question.for_replay || !node || node->name() != kGraphedBackward) {
      return;
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      const auto* leaf =
          dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
      if (leaf == nullptr || !willRun(edge.function.get())) {
        continue;
      }
      const at::Tensor& gradient = leaf->variable.grad();
      Use use = capture_;
      use.address = torch::cuda::liveness::dataAddress(gradient);
      const BlockPtr block = outputs_.containing(use.address);
      if (block && block->died == 0) {
        use.dtype = gradient.scalar_type();
        use.shape = DimVector(gradient.sizes());
        findings.push_back({&kOverwrittenGradient, describe(*block, {use})});
      }
    }
  }

 private:
  bool has_backward_ = false;
  BlockIndex outputs_;
  Use capture_;
};

const bool kOverwrittenGradientCheck = registerCheck(
    {kOverwrittenGradient.kind,
     "Change",
     kStrict,
     130,
     makeCheck<OverwrittenGradientCheck>});

} // namespace
} // namespace c10::cuda::liveness
