// Times the checker's core with no GPU, and prints one JSON object that is
// keyed by the number of live inputs.

#include <ATen/cuda/liveness/inputs/Inputs.h>
#include <c10/cuda/liveness/Stacks.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace c10::cuda::liveness {
namespace {

constexpr Address kBase = Address{1} << 40;
constexpr size_t kBlockSize = 512;
constexpr size_t kGraphs = 2000;
constexpr int kRepeats = 7;

Allocation block(size_t index) {
  return {kBase + index * kBlockSize, kBlockSize};
}

template <typename Work>
double nanosecondsEach(size_t count, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  for (size_t i = 0; i < count; ++i) {
    work(i);
  }
  const std::chrono::duration<double, std::nano> elapsed =
      std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(count);
}

double heapBytes() {
  const auto info = mallinfo2();
  return static_cast<double>(info.uordblks + info.hblkhd);
}

void allocate(AllocationTable& table, size_t count) {
  table.mapped({kBase, size_t{1} << 32}, kDefaultPool);
  for (size_t i = 0; i < count; ++i) {
    table.allocated(block(i));
  }
}

// Each input has an op of its own, with one kernel. The op takes a stack, as
// the log does for a tensor that it has not seen.
std::unique_ptr<Inputs> capture(AllocationTable& table, size_t count) {
  static const OpType add{"aten::add", OpKind::Aten};
  const auto record = std::make_shared<Record>();
  record->pool = {0, 1};
  record->opened = table.openCapture(record->pool);
  for (Index i = 0; i < count; ++i) {
    const Address address = block(i).address;
    Op& op = record->ops.emplace_back(Op{&add, add.kind});
    op.operands = {i, i + 1};
    op.began = table.now();
    op.trace = captureTrace();
    op.has_launched = true;
    record->operands.push_back({address, address, kBlockSize, {}, {}, i});
    record->sightings.push_back({std::nullopt, i});
    record->parameters.push_back(
        {Parameter::Role::Argument,
         record->addBytes(&address, sizeof(address))});
    record->nodes.push_back({nullptr, "kernel", true, i, i, {i, i + 1}});
  }
  auto inputs = std::make_unique<Inputs>(table, record);
  inputs->collect(record->pool, /*workspaces=*/{});
  return inputs;
}

double allocateAndFree(size_t inputs) {
  AllocationTable table;
  allocate(table, inputs);
  const auto graph = capture(table, inputs);
  return nanosecondsEach(1'000'000, [&](size_t i) {
    const Allocation temporary = block(inputs + i % 16);
    table.allocated(temporary);
    table.freed(temporary.address);
  });
}

double recordUse(size_t inputs) {
  AllocationTable table;
  allocate(table, inputs);
  std::unique_ptr<Inputs> graph;
  return nanosecondsEach(1, [&](size_t) { graph = capture(table, inputs); }) /
      static_cast<double>(inputs);
}

// Every graph uses the first blocks, and none uses those after them.
template <bool used>
double freeBesideGraphs(size_t inputs) {
  constexpr size_t kFreed = 50;
  AllocationTable table;
  std::vector<std::unique_ptr<Inputs>> graphs;
  allocate(table, inputs + kFreed);
  graphs.push_back(capture(table, inputs));
  for (size_t i = 0; i < kGraphs; ++i) {
    graphs.push_back(capture(table, kFreed));
  }
  return nanosecondsEach(kFreed, [&](size_t i) {
    table.freed(block(used ? i : inputs + i).address);
  });
}

// The table's block, and the graph's record and watch, together.
double bytesPerInput(size_t inputs) {
  const double before = heapBytes();
  AllocationTable table;
  allocate(table, inputs);
  const auto graph = capture(table, inputs);
  return (heapBytes() - before) / static_cast<double>(inputs);
}

double median(double (*measure)(size_t), size_t inputs) {
  std::array<double, kRepeats> samples{};
  std::generate(
      samples.begin(), samples.end(), [&] { return measure(inputs); });
  std::sort(samples.begin(), samples.end());
  return samples[kRepeats / 2];
}

void print(size_t inputs) {
  std::printf(
      R"("%zu": {"allocate_free_ns": %.1f, "record_use_ns": %.1f, )"
      R"("free_unused_by_2000_graphs_ns": %.1f, )"
      R"("free_used_by_2000_graphs_ns": %.1f, "bytes_per_input": %.1f})",
      inputs,
      median(allocateAndFree, inputs),
      median(recordUse, inputs),
      median(freeBesideGraphs<false>, inputs),
      median(freeBesideGraphs<true>, inputs),
      median(bytesPerInput, inputs));
}

} // namespace
} // namespace c10::cuda::liveness

int main() {
  c10::cuda::liveness::setStackSources({torch::unwind::unwind});
  std::printf("{");
  c10::cuda::liveness::print(10'000);
  std::printf(", ");
  c10::cuda::liveness::print(100'000);
  std::printf("}\n");
}
