#include <ATen/cuda/liveness/strict/NodeOrder.h>
#include <ATen/cuda/liveness/strict/Strict.h>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kBranchRace{
    "race-between-branches",
    "reused",
    "is a temporary that was freed and reused while a node on another branch "
    "of the graph may still use it",
    "Keep a reference to the temporary until its stream has waited for the "
    "other one, or call record_stream() on it."};

// A kernel outside any op, on a stream that runs no op, shows only when that
// stream is joined. By then another temporary may lie where its own did. So we
// list the graph's nodes at each op, for as long as that is cheap.
struct ForkObserver final : OpObserver {
  static constexpr size_t kMostNodes = 512;
  size_t nodes = 0;

  void onOp(const OpStart& start, Capture& capture) override {
    if (start.is_outermost && capture.log.isOnFirstThread() &&
        nodes < kMostNodes) {
      if (const auto info = capture.info()) {
        nodes = capture.log.markWholeGraph(info->graph);
      }
    }
  }
};

bool isOneChain(const Record& record) {
  std::set<const void*> from;
  std::set<const void*> to;
  return record.edges.size() + 1 >= record.handles.size() &&
      std::all_of(
             record.edges.begin(), record.edges.end(), [&](const Edge& edge) {
               return edge.is_full && from.insert(edge.from).second &&
                   to.insert(edge.to).second;
             });
}

// Its findings are known when the capture ends. An op's first use of a new
// block is a write, so every earlier use of that memory must come before it.
class BranchRaceCheck final : public Check {
 public:
  explicit BranchRaceCheck(const CapturedGraph& graph) {
    const Record& record = graph.record;
    // No edge leads into the body of a conditional node.
    if (graph.coverage->hasErrors() || record.has_conditional_node ||
        isOneChain(record)) {
      return;
    }
    const NodeOrder order(record);
    const std::vector<NodeUse> all = usesOfTemporaries(graph);
    std::map<Tick, Uses> by_birth;
    for (const NodeUse& each : all) {
      by_birth[each.block->born].push_back(&each);
    }
    bool has_gap = false;
    for (const auto& [born, uses] : by_birth) {
      const NodeUse& first = *uses.front();
      const void* reuse = record.nodes[first.node].handle;
      for (const Uses* earlier : takeOver(*first.block, uses)) {
        for (const NodeUse* old : *earlier) {
          const void* node = record.nodes[old->node].handle;
          if (!overlap(*old, first) || node == reuse) {
            continue;
          }
          if (order.areUnordered(node, reuse)) {
            addRace(*old, first);
          } else if (
              old->node < first.node && !order.endsBeforeStartOf(node, reuse) &&
              !std::exchange(has_gap, true)) {
            noteGap(
                "programmatic-launch",
                "whether a kernel that may start early waits before it reuses "
                "the memory of a temporary",
                first.use.trace);
          }
        }
      }
    }
    holders_.clear();
  }

  bool isNeeded() const override {
    return !races_.empty();
  }

  void collect(Question /*question*/, std::vector<Finding>& findings) override {
    for (const auto& entry : races_) {
      findings.push_back(entry.second);
    }
  }

 private:
  using Uses = std::vector<const NodeUse*>;

  // A kernel that is passed the start of a block is taken to use all of it.
  static Address endOf(const NodeUse& each) {
    const bool is_bare_start = each.use.dtype == ScalarType::Undefined &&
        each.use.address == each.block->address;
    return is_bare_start
        ? each.block->end()
        : std::min(each.block->end(), each.use.address + sizeOf(each.use));
  }

  static bool overlap(const NodeUse& left, const NodeUse& right) {
    return left.use.address < endOf(right) && right.use.address < endOf(left);
  }

  // Returns the uses of the blocks that last held any part of this one.
  std::vector<const Uses*> takeOver(const Block& block, const Uses& uses) {
    for (const Address edge : {block.address, block.end()}) {
      holders_.emplace(edge, std::prev(holders_.upper_bound(edge))->second);
    }
    const auto first = holders_.find(block.address);
    const auto last = holders_.find(block.end());
    std::vector<const Uses*> earlier;
    for (auto part = first; part != last; ++part) {
      if (part->second != nullptr) {
        earlier.push_back(part->second);
      }
    }
    holders_.erase(first, last);
    holders_.emplace(block.address, &uses);
    return earlier;
  }

  void addRace(const NodeUse& old, const NodeUse& reuse) {
    Input input = describe(*old.block, {old.use});
    // No input of the graph has died.
    input.alive = true;
    races_.emplace(
        old.block->born,
        Finding{&kBranchRace, std::move(input), reuse.use.trace});
  }

  // From each address up to the next. Needed only by the constructor.
  std::map<Address, const Uses*> holders_{{0, nullptr}};
  std::map<Tick, Finding> races_;
};

const bool kBranchRaceCheck = registerCheck(
    {kBranchRace.kind,
     "Reuse",
     kStrict,
     100,
     makeCheck<BranchRaceCheck>,
     makeObserver<ForkObserver>});

} // namespace

} // namespace c10::cuda::liveness
