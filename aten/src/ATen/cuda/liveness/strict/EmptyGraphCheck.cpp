#include <ATen/cuda/liveness/strict/Strict.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kEmptyGraph{
    "empty-graph",
    "no-nodes",
    "has no nodes, so a replay does nothing",
    "The step ran on another stream or GPU than the capture, or launched "
    "nothing. Launch it on the current stream of the capture's GPU."};

// What any thread ran, the ops that are not logged included.
struct RanObserver final : OpObserver {
  std::atomic<bool> ran_allocating_op{false};
  std::atomic<bool> ran_other_op{false};

  void onOp(const OpStart& start, Capture& /*capture*/) override {
    if (ran_other_op) {
      return;
    }
    const std::string_view name = start.type.name;
    if (start.type.role == OpType::Role::Allocates) {
      ran_allocating_op = true;
    } else if (
        start.type.kind == OpKind::Aten
            ? name != "aten::empty_like" && name != "aten::new_empty"
            : start.function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
      ran_other_op = true;
    }
  }
};

bool hasEscapedWork(const CapturedGraph& graph) {
  for (const Step& step : uncapturedSteps(graph)) {
    if (std::any_of(
            step.begin(), step.end(), [](auto& it) { return it.is_written; })) {
      return true;
    }
  }
  const auto is_elsewhere = [&](const Operand& tensor) {
    return tensor.device.is_cuda() && tensor.device != graph.stream.device();
  };
  const Record& record = graph.record;
  return std::any_of(record.ops.begin(), record.ops.end(), [&](const Op& op) {
    const auto tensors = op.operands.of(record.operands);
    return op.is_captured &&
        std::any_of(tensors.begin(), tensors.end(), is_elsewhere);
  });
}

// Such as a step that only takes views. Compiled code allocates with no op,
// while an extension that launches on the wrong stream calls empty() at most.
bool hadNothingToLaunch(const CapturedGraph& graph) {
  const auto& seen = *static_cast<RanObserver*>(graph.observer);
  const bool ran = seen.ran_other_op ||
      (!poolBirths(graph).empty() && !seen.ran_allocating_op);
  return ran && !hasEscapedWork(graph);
}

class EmptyGraphCheck final : public Check {
 public:
  explicit EmptyGraphCheck(const CapturedGraph& graph)
      : is_empty_(
            graph.record.handles.empty() && !graph.coverage->hasErrors() &&
            !hadNothingToLaunch(graph)) {
    capture_.trace = graph.record.began_at;
  }

  bool isNeeded() const override {
    return is_empty_;
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    // Programs keep an empty graph that they never replay, to hold a pool.
    if (question.for_replay) {
      findings.push_back(
          findingAbout(kEmptyGraph, 0, "The graph", "", capture_));
    }
  }

 private:
  const bool is_empty_;
  Use capture_;
};

const bool kEmptyGraphCheck = registerCheck(
    {kEmptyGraph.kind,
     "Change",
     kStrict,
     90,
     makeCheck<EmptyGraphCheck>,
     makeObserver<RanObserver>});

} // namespace

} // namespace c10::cuda::liveness
