#include <ATen/cuda/liveness/strict/Strict.h>

#include <c10/cuda/liveness/Stacks.h>

#include <list>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kOverwritten{
    "pool-value-overwritten",
    "replay-order",
    "holds a value from one graph that another graph's replay has overwritten",
    "Graphs that share a pool reuse each other's free memory. Replay the "
    "producer again first, hold the tensor while the other graph is captured, "
    "or give that graph a pool of its own."};

// One graph, as the others in its pool see it. Locked with Pools.
struct Member {
  // Counts the pool's replays. 0 if this graph has had none.
  uint64_t replayed = 0;
  Trace replayed_at;
  // The ends of the ranges that it allocated, by their starts.
  std::map<Address, Address> ranges;
  // Those of its blocks that outlived its capture.
  BlockIndex outputs;
  // The birth of the first of those.
  Tick first_output = 0;

  bool touches(const Allocation& memory) const {
    auto range = ranges.lower_bound(memory.end());
    return range != ranges.begin() && (--range)->second > memory.address;
  }
};

using MembersByAge =
    std::multimap<Tick, std::shared_ptr<Member>, std::greater<>>;

struct Pool {
  // The last one replayed is first.
  std::list<std::shared_ptr<Member>> members;
  // By first_output, the latest first. Those that have none come last.
  MembersByAge by_age;
  uint64_t replays = 0;
};

struct Pools : std::map<PoolId, Pool> {};

// It costs a replay one stack if the pool is shared, and a step for each graph
// that was replayed since a producer.
class PoolOverwriteCheck final : public Check {
 public:
  explicit PoolOverwriteCheck(const CapturedGraph& graph)
      : pool_id_(graph.pools.front()) {
    const auto member = describeMember(graph);
    std::vector<SharedValue> read = findValuesRead(graph);
    const Locked<Pools> pools;
    pool_ = &pools->operator[](pool_id_);
    for (SharedValue& value : read) {
      if (findProducer(value)) {
        values_.push_back(std::move(value));
      }
    }
    // Made apart, so that a failed allocation leaves it in neither list.
    std::list<std::shared_ptr<Member>> one{member};
    position_by_age_ = pool_->by_age.emplace(member->first_output, member);
    position_ = one.begin();
    pool_->members.splice(pool_->members.end(), one);
  }

  ~PoolOverwriteCheck() override {
    const Locked<Pools> pools;
    pool_->members.erase(position_);
    pool_->by_age.erase(position_by_age_);
    if (pool_->members.empty()) {
      pools->erase(pool_id_);
    }
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    // Outside a replay, nothing says that the producer will not run first.
    if (!question.for_replay) {
      return;
    }
    const Locked<Pools> pools;
    for (const SharedValue& value : values_) {
      if (const Member* culprit = overwriterOf(value)) {
        findings.push_back(
            {&kOverwritten,
             describe(*value.block, {value.use}),
             culprit->replayed_at,
             {}});
      }
    }
  }

  void onLaunched(CUstream /*stream*/) override {
    // A graph that is alone in its pool has no other's value to overwrite.
    const Trace trace = sharesPool() ? captureTrace() : Trace{};
    const Locked<Pools> pools;
    (*position_)->replayed = ++pool_->replays;
    (*position_)->replayed_at = trace;
    pool_->members.splice(pool_->members.begin(), pool_->members, position_);
  }

 private:
  // A value that this graph reads and another one writes.
  struct SharedValue {
    BlockPtr block;
    Use use;
    std::weak_ptr<Member> producer;
    bool surely_read = false;
  };

  static std::vector<SharedValue> findValuesRead(const CapturedGraph& graph) {
    const Record& record = graph.record;
    std::vector<SharedValue> values;
    std::set<Address> seen;
    for (Index i = 0; i < graph.inputs.accesses.size(); ++i) {
      const Access& access = graph.inputs.accesses[i];
      const BlockPtr& block = access.block;
      if (!block || block->pool == kDefaultPool || isBornHere(record, block) ||
          access.evidence == Evidence::Workspace) {
        continue;
      }
      const bool is_segment = block->memory == MemoryKind::Segment;
      if (seen.insert(is_segment ? access.address : block->address).second &&
          !isWritten(record, access)) {
        const Use use = graph.inputs.use(i);
        const bool surely_read = use.evidence == Evidence::CopySource ||
            (record.kindOf(record.nodes[access.node]) == OpKind::Aten &&
             use.op.back() != '_');
        values.push_back({block, use, {}, surely_read});
      }
    }
    return values;
  }

  bool sharesPool() const {
    const Locked<Pools> pools;
    return pool_->members.size() > 1;
  }

  static std::shared_ptr<Member> describeMember(const CapturedGraph& graph) {
    auto member = std::make_shared<Member>();
    std::map<Address, Address> ends;
    for (const BlockPtr& block : poolBirths(graph)) {
      if (block->pool != graph.pools.front()) {
        continue;
      }
      ends[block->address] = std::max(ends[block->address], block->end());
      if (block->died == 0) {
        member->outputs.insert(block);
        if (member->first_output == 0 || block->born < member->first_output) {
          member->first_output = block->born;
        }
      }
    }
    auto& merged = member->ranges;
    for (const auto& [begin, end] : ends) {
      if (merged.empty() || merged.rbegin()->second < begin) {
        merged.emplace(begin, end);
      } else {
        merged.rbegin()->second = std::max(merged.rbegin()->second, end);
      }
    }
    return member;
  }

  // Behind a borrowed tensor the block may be gone. The producer is then the
  // last graph that left an output there.
  bool findProducer(SharedValue& value) const {
    const BlockPtr used = value.block;
    const bool is_borrowed = used->memory == MemoryKind::Segment;
    const MembersByAge& by_age = pool_->by_age;
    auto next = is_borrowed ? by_age.begin() : by_age.lower_bound(used->born);
    for (; next != by_age.end(); ++next) {
      const auto& member = next->second;
      BlockPtr output = member->outputs.containing(value.use.address);
      if (output && (output == used || is_borrowed)) {
        value.block = std::move(output);
        value.producer = member;
        return true;
      }
    }
    return false;
  }

  const Member* overwriterOf(const SharedValue& value) const {
    const auto producer = value.producer.lock();
    const Member& self = **position_;
    if (!producer || producer->replayed == 0) {
      return nullptr;
    }
    // A tensor that is still held may be scratch space, or may have been
    // refilled since we last read it.
    if (value.block->died == 0 &&
        (!value.surely_read || self.replayed > producer->replayed)) {
      return nullptr;
    }
    for (const auto& other : pool_->members) {
      if (other == producer) {
        break;
      }
      if (other.get() != &self && other->touches(*value.block)) {
        return other.get();
      }
    }
    return nullptr;
  }

  std::vector<SharedValue> values_;
  const PoolId pool_id_;
  Pool* pool_ = nullptr;
  std::list<std::shared_ptr<Member>>::iterator position_;
  MembersByAge::iterator position_by_age_;
};

const bool kPoolOverwriteCheck = registerCheck(
    {kOverwritten.kind,
     "Overwriting Replay",
     kStrict,
     40,
     makeCheck<PoolOverwriteCheck>});

} // namespace

} // namespace c10::cuda::liveness
