#include <ATen/cuda/liveness/StrictCheck.h>

#include <c10/cuda/liveness/Lock.h>
#include <c10/cuda/liveness/StackStore.h>

#include <list>

namespace at::cuda::liveness {
namespace {

constexpr Diagnosis kOverwritten{
    "pool-value-overwritten",
    "replay-order",
    "holds a value from one graph that another graph's replay has overwritten",
    "Graphs that share a pool reuse each other's free memory. Replay the "
    "producer again first, hold the tensor while the other graph is captured, "
    "or give that graph a pool of its own."};

// One graph, as the others in its pool see it. Guarded by the StateLock.
struct Member {
  Tick captured = 0;
  // Counts the pool's replays. 0 if this graph has had none.
  uint64_t replayed = 0;
  Trace replayed_at;
  // The ends of the ranges that it allocated, by their starts.
  std::map<Address, Address> ranges;
  // Those of its blocks that outlived its capture.
  BlockIndex outputs;

  bool touches(const Allocation& memory) const {
    auto range = ranges.lower_bound(memory.end());
    return range != ranges.begin() && (--range)->second > memory.address;
  }
};

struct Pool {
  // The last one replayed is first.
  std::list<std::shared_ptr<Member>> members;
  uint64_t replays = 0;
};

std::map<PoolId, Pool>& pools() {
  static auto& instance = *new std::map<PoolId, Pool>();
  return instance;
}

class PoolOverwriteCheck final : public StrictCheck {
 public:
  ~PoolOverwriteCheck() override {
    StateLock lock;
    if (pool_ != nullptr) {
      pool_->members.erase(position_);
      if (pool_->members.empty()) {
        pools().erase(pool_id_);
      }
    }
  }

  void onUse(const ObservedUse& use) override {
    const auto& [block, pool] = use.location;
    const Reference& reference = use.reference;
    if (!block || pool == kDefaultPool || use.born_in_capture ||
        reference.evidence == Evidence::Workspace) {
      return;
    }
    const bool is_segment = block->memory == MemoryKind::Segment;
    const bool is_first_use =
        seen_.insert(is_segment ? reference.address : block->address).second;
    const bool writes = reference.evidence == Evidence::Destination ||
        (reference.argument != nullptr && reference.argument->overwritten);
    if (is_first_use && !writes) {
      const bool surely_read = reference.evidence == Evidence::CopySource ||
          (use.op.launch.kind == Launch::Kind::AtenOp &&
           use.op.name.back() != '_');
      bridges_.push_back({block, use.site.use(reference), {}, surely_read});
    }
  }

  bool onCaptured(const CapturedGraph& graph) override {
    const auto member = describeMember(graph);
    StateLock lock;
    pool_id_ = graph.pool;
    pool_ = &pools()[pool_id_];
    std::vector<Bridge> bridges;
    for (Bridge& bridge : bridges_) {
      if (findProducer(bridge)) {
        bridges.push_back(std::move(bridge));
      }
    }
    bridges_ = std::move(bridges);
    position_ = pool_->members.insert(pool_->members.end(), member);
    seen_ = {};
    // A later graph may join the pool.
    return true;
  }

  void collect(CUstream /*stream*/, std::vector<Finding>& findings) override {
    StateLock lock;
    for (const Bridge& bridge : bridges_) {
      if (const Member* culprit = overwriterOf(bridge)) {
        findings.push_back(
            {&kOverwritten,
             describe(*bridge.block, {bridge.use}),
             culprit->replayed_at,
             {}});
      }
    }
  }

  void onLaunched(CUstream /*stream*/) override {
    // A graph that is alone in its pool has no other's value to overwrite.
    const Trace trace = sharesPool() ? captureTrace() : Trace{};
    StateLock lock;
    if (pool_ != nullptr) {
      (*position_)->replayed = ++pool_->replays;
      (*position_)->replayed_at = trace;
      pool_->members.splice(pool_->members.begin(), pool_->members, position_);
    }
  }

 private:
  // A value that this graph reads and another one writes.
  struct Bridge {
    BlockPtr block;
    Use use;
    std::weak_ptr<Member> producer;
    bool surely_read = false;
  };

  bool sharesPool() const {
    StateLock lock;
    return pool_ != nullptr && pool_->members.size() > 1;
  }

  static std::shared_ptr<Member> describeMember(const CapturedGraph& graph) {
    auto member = std::make_shared<Member>();
    member->captured = Ledger::global().now();
    std::map<Address, Address> ends;
    for (const BlockPtr& block : graph.pool_births) {
      if (block->pool != graph.pool) {
        continue;
      }
      ends[block->address] = std::max(ends[block->address], block->end());
      if (block->died == 0) {
        member->outputs.insert(block);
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
  bool findProducer(Bridge& bridge) const {
    const BlockPtr used = bridge.block;
    Tick newest = 0;
    for (const auto& member : pool_->members) {
      BlockPtr output = member->outputs.containing(bridge.use.address);
      if (output && member->captured > newest &&
          (output == used || used->memory == MemoryKind::Segment)) {
        newest = member->captured;
        bridge.block = std::move(output);
        bridge.producer = member;
      }
    }
    return newest != 0;
  }

  const Member* overwriterOf(const Bridge& bridge) const {
    const auto producer = bridge.producer.lock();
    const Member& self = **position_;
    if (!producer || producer->replayed == 0) {
      return nullptr;
    }
    // A tensor that is still held may be scratch space, or may have been
    // refilled since we last read it.
    if (bridge.block->died == 0 &&
        (!bridge.surely_read || self.replayed > producer->replayed)) {
      return nullptr;
    }
    for (const auto& other : pool_->members) {
      if (other == producer) {
        break;
      }
      if (other.get() != &self && other->touches(*bridge.block)) {
        return other.get();
      }
    }
    return nullptr;
  }

  // For the length of the capture.
  ska::flat_hash_set<Address> seen_;

  std::vector<Bridge> bridges_;
  PoolId pool_id_;
  Pool* pool_ = nullptr;
  std::list<std::shared_ptr<Member>>::iterator position_;
};

} // namespace

std::shared_ptr<StrictCheck> makePoolOverwriteCheck() {
  return std::make_shared<PoolOverwriteCheck>();
}

} // namespace at::cuda::liveness
