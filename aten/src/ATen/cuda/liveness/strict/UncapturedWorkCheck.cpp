#include <ATen/cuda/liveness/strict/Strict.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kOtherStream{
    "uncaptured-work",
    "other-stream",
    "was written during the capture on a stream that was not capturing, so "
    "replays read that one result",
    "Call wait_stream() to make that stream wait for the capturing one before "
    "the op, and the reverse after it. If the op should run only once, run it "
    "before the capture."};

constexpr Diagnosis kReadTooEarly{
    "uncaptured-work",
    "read-too-early",
    "is computed by the graph, but was read during the capture on a stream "
    "that was not capturing, so that op saw no values and replays skip it",
    "Call wait_stream() to make that stream wait for the capturing one before "
    "the op, and the reverse after it."};

bool overlap(const Use& left, const Use& right) {
  return left.address < right.address + sizeOf(right) &&
      right.address < left.address + sizeOf(left);
}

// Its findings are known when the capture ends.
class UncapturedWorkCheck final : public Check {
 public:
  explicit UncapturedWorkCheck(const CapturedGraph& graph)
      : inputs_(graph.inputs.watched) {
    // A stream that could not be asked looks like one that was not capturing.
    if (graph.coverage->hasErrors()) {
      return;
    }
    const std::vector<Step> steps = uncapturedSteps(graph);
    auto writes = findWrites(steps);
    for (Index i = 0; !writes.empty() && i < graph.inputs.accesses.size();
         ++i) {
      const Access& read = graph.inputs.accesses[i];
      if (!read.block || isWritten(graph.record, read)) {
        continue;
      }
      const auto [first, last] = writes.equal_range(read.block->born);
      const auto write = std::find_if(first, last, [&](const auto& entry) {
        return overlap(entry.second, graph.inputs.use(i));
      });
      if (write != last) {
        stale_.push_back(write->second);
        writes.erase(first, last);
      }
    }
    if (stale_.empty() && !writes.empty()) {
      findEarlyReads(graph, steps);
    }
  }

  bool isNeeded() const override {
    return !stale_.empty() || !early_reads_.empty();
  }

  void collect(Question /*question*/, std::vector<Finding>& findings) override {
    for (const Use& write : stale_) {
      if (auto input = inputs_.liveInputAt(write.address)) {
        findings.push_back({&kOtherStream, std::move(*input), write.trace});
      }
    }
    findings.insert(findings.end(), early_reads_.begin(), early_reads_.end());
  }

 private:
  // By block. A new tensor that was made from no older one is a constant, and
  // once is enough for that.
  static std::multimap<Tick, Use> findWrites(ArrayRef<Step> uncaptured) {
    std::multimap<Tick, Use> writes;
    const auto is_constant = [&](const Touch& operand) {
      return operand.is_new && writes.count(operand.block->born) == 0;
    };
    for (const auto& step : uncaptured) {
      if (std::all_of(step.begin(), step.end(), is_constant)) {
        continue;
      }
      for (const Touch& operand : step) {
        if (operand.is_written && operand.block) {
          writes.emplace(operand.block->born, operand.use);
        }
      }
    }
    return writes;
  }

  // Only by an op that writes an older tensor. One that makes a new tensor may
  // take another just for its type, as type_as() does.
  void findEarlyReads(const CapturedGraph& graph, ArrayRef<Step> steps) {
    std::set<BlockPtr> computed;
    for (const NodeUse& each : usesOfTemporaries(graph)) {
      if (each.use.evidence == Evidence::Destination &&
          isBornHere(graph.record, each.block)) {
        computed.insert(each.block);
      }
    }
    const auto writes_older = [](const Touch& operand) {
      return operand.is_written && !operand.is_new;
    };
    for (const Step& operands : steps) {
      if (std::none_of(operands.begin(), operands.end(), writes_older)) {
        continue;
      }
      for (const Touch& read : operands) {
        if (computed.erase(read.block) != 0 && !read.is_written) {
          Input input = describe(*read.block, {read.use});
          // No input of the graph has died.
          input.alive = true;
          early_reads_.push_back(
              {&kReadTooEarly, std::move(input), read.use.trace});
        }
      }
    }
  }

  WatchList& inputs_;
  std::vector<Finding> early_reads_;
  std::vector<Use> stale_;
};

const bool kUncapturedWorkCheck = registerCheck(
    {kOtherStream.kind, "Write", kStrict, 80, makeCheck<UncapturedWorkCheck>});

} // namespace

} // namespace c10::cuda::liveness
