#include <ATen/cuda/liveness/checks/Check.h>

#include <c10/cuda/liveness/CauseOfFree.h>

namespace c10::cuda::liveness {
namespace {

// It costs a replay one flag. CauseOfFree.cpp has its diagnoses.
class DeadInputCheck final : public Check {
 public:
  explicit DeadInputCheck(const CapturedGraph& graph)
      : inputs_(graph.watched) {}

  void collect(Question question, std::vector<Finding>& findings) override {
    inputs_.appendDead(findings, /*only_new=*/question.for_replay);
  }

  void setDismissed(const std::set<uint64_t>& ids) override {
    inputs_.setDismissed(ids);
  }

 private:
  WatchList& inputs_;
};

} // namespace

extern const CheckType kDeadInputCheck{
    kDeadInput,
    "Deletion",
    /*strict_only=*/false,
    makeCheck<DeadInputCheck>};

} // namespace c10::cuda::liveness
