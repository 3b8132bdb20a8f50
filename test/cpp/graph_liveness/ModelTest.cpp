#include "Fixtures.h"

#include <algorithm>
#include <list>
#include <random>

namespace c10::cuda::liveness::test {
namespace {

// Runs a random program on the core, and on a model that keeps one entry for
// each unit of memory and looks at every graph on every free.
class Simulation {
 public:
  explicit Simulation(uint64_t seed) : random_(seed) {}

  // Returns false if the event that was drawn could not happen.
  bool step() {
    ++now_;
    const size_t draw = pick(100);
    if (draw < 35) {
      return allocate();
    }
    if (draw < 65) {
      return free(pick(kUnits));
    }
    if (draw < 88) {
      return use();
    }
    if (draw < 92) {
      return advanceGraph();
    }
    return draw < 94 ? toggleSegment() : compare();
  }

  size_t clean_verdicts = 0;
  size_t dead_verdicts = 0;

 private:
  static constexpr size_t kUnitsEach = 48;
  static constexpr size_t kUnits = 4 * kUnitsEach;
  static constexpr std::array<PoolId, 4> kPools{
      kDefaultPool,
      kDefaultPool,
      kPoolA,
      kPoolB};

  struct Memory {
    size_t first = 0;
    size_t count = 0;
    size_t born = 0;
    bool alive = true;
  };
  using MemoryPtr = std::shared_ptr<Memory>;

  struct Graph {
    Graph(AllocationTable& table, PoolId id, bool is_detailed)
        : capture(table, id, is_detailed), pool(std::move(id)) {}

    Capture capture;
    WatchList& list = capture.inputs.watched;
    PoolId pool;
    bool is_open = true;
    size_t opened = 0;
    std::vector<MemoryPtr> inputs;
    bool has_news = false;
  };

  size_t pick(size_t count) {
    return random_() % count;
  }

  static PoolId poolOf(size_t unit) {
    return kPools.at(unit / kUnitsEach);
  }

  Graph* anyGraph() {
    const auto index = static_cast<ptrdiff_t>(pick(graphs_.size() + 1));
    const auto position = std::next(graphs_.begin(), index);
    return position == graphs_.end() ? nullptr : &*position;
  }

  bool isFree(size_t first, size_t count) const {
    return std::all_of(
        &owners_.at(first), &owners_.at(first) + count, std::logical_not());
  }

  bool allocate() {
    const size_t first = pick(kUnits);
    const size_t count = std::min(1 + pick(3), kUnitsEach - first % kUnitsEach);
    if (!mapped_.at(first / kUnitsEach) || !isFree(first, count)) {
      return false;
    }
    std::fill_n(
        &owners_.at(first),
        count,
        std::make_shared<Memory>(Memory{first, count, now_}));
    table_.allocated(units(first, count), poolOf(first));
    return true;
  }

  bool free(size_t unit) {
    const MemoryPtr memory = owners_.at(unit);
    if (!memory) {
      return false;
    }
    memory->alive = false;
    std::fill_n(&owners_.at(memory->first), memory->count, nullptr);
    for (Graph& graph : graphs_) {
      graph.has_news |= std::ranges::count(graph.inputs, memory) != 0;
    }
    table_.freed(at(memory->first));
    return true;
  }

  bool toggleSegment() {
    const size_t segment = pick(kPools.size());
    const Allocation range = units(segment * kUnitsEach, kUnitsEach);
    if (!mapped_.at(segment)) {
      table_.mapped(range, kPools.at(segment));
    } else if (pick(30) == 0) {
      for (size_t i = 0; i < kUnitsEach; ++i) {
        free(segment * kUnitsEach + i);
      }
      table_.unmapped(range.address, range.size);
    } else {
      return false;
    }
    mapped_.at(segment) = !mapped_.at(segment);
    return true;
  }

  bool use() {
    Graph* graph = anyGraph();
    const size_t unit = pick(kUnits);
    const MemoryPtr memory = owners_.at(unit);
    if (graph == nullptr || !graph->is_open || !memory) {
      return false;
    }
    Capture& capture = graph->capture;
    const Index op = pick(2) == 0
        ? capture.beginOp(
              "op", {{at(unit), units(memory->first, memory->count)}})
        : kNone;
    const Evidence evidence =
        pick(2) == 0 ? Evidence::Field : Evidence::Parameter;
    Node& node =
        capture.launch({"k", {{at(unit) + pick(kUnit), evidence}}}, op);
    // A launch can be noticed after its input was freed.
    if (pick(20) == 0) {
      free(unit);
      node.by = table_.now();
    }
    const bool is_own = poolOf(unit) == graph->pool;
    if (!is_own && std::ranges::count(graph->inputs, memory) == 0) {
      graph->inputs.push_back(memory);
    }
    return true;
  }

  // Begins, ends or destroys a graph.
  bool advanceGraph() {
    Graph* graph = anyGraph();
    if (graph == nullptr) {
      const PoolId pool = pick(2) == 0 ? kPoolA : kPoolB;
      graphs_.emplace_back(table_, pool, pick(2) == 0).opened = now_;
    } else if (graph->is_open && pick(10) != 0) {
      graph->capture.finish();
      graph->is_open = false;
      std::erase_if(graph->inputs, [&](const MemoryPtr& memory) {
        return poolOf(memory->first) != kDefaultPool &&
            memory->born > graph->opened && !memory->alive;
      });
      EXPECT_NE(graph->list.hasNewDeaths(), deadIn(graph->list).empty());
      dismissAll(*graph);
    } else {
      graphs_.remove_if([&](const Graph& other) { return &other == graph; });
    }
    return true;
  }

  static void dismissAll(Graph& graph) {
    std::set<uint64_t> ids;
    for (const Finding& finding : findingsOf(graph.list)) {
      ids.insert(finding.input.id);
    }
    graph.list.setDismissed(ids);
    graph.has_news = false;
  }

  void compareHolder(const Finding& finding) const {
    const size_t unit = (finding.input.address - at(0)) / kUnit;
    if (const MemoryPtr& owner = owners_.at(unit)) {
      EXPECT_EQ(finding.holder.state, Holder::State::Allocated);
      EXPECT_EQ(finding.holder.address, at(owner->first));
      EXPECT_EQ(finding.holder.size, owner->count * kUnit);
    } else if (mapped_.at(unit / kUnitsEach)) {
      EXPECT_EQ(finding.holder.state, Holder::State::Cached);
    } else {
      EXPECT_EQ(finding.holder.state, Holder::State::Returned);
    }
  }

  bool compare() {
    Graph* graph = anyGraph();
    if (graph == nullptr || graph->is_open) {
      return false;
    }
    Addresses all;
    Addresses dead;
    for (const MemoryPtr& memory : graph->inputs) {
      all.push_back(at(memory->first));
      if (!memory->alive) {
        dead.push_back(at(memory->first));
      }
    }
    EXPECT_EQ(graph->list.hasNewDeaths(), graph->has_news);
    EXPECT_EQ(inputsOf(graph->list), all);
    EXPECT_EQ(deadIn(graph->list), dead);
    for (const Finding& finding : findingsOf(graph->list)) {
      compareHolder(finding);
    }
    dismissAll(*graph);
    (dead.empty() ? clean_verdicts : dead_verdicts) += all.empty() ? 0 : 1;
    return true;
  }

  std::mt19937_64 random_;
  size_t now_ = 0;
  AllocationTable table_;
  std::array<MemoryPtr, kUnits> owners_;
  std::array<bool, kPools.size()> mapped_{};
  std::list<Graph> graphs_;
};

TEST(Model, AgreesOverAMillionEvents) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    Simulation simulation(seed);
    for (size_t events = 0; events < 100'000;) {
      events += simulation.step() ? 1 : 0;
    }
    EXPECT_TRUE(simulation.clean_verdicts > 100);
    EXPECT_TRUE(simulation.dead_verdicts > 100);
  }
}

} // namespace
} // namespace c10::cuda::liveness::test
