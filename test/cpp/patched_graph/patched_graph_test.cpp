// Tests the patched at::cuda::CUDAGraph on a CUDA device, with no Python.

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/CUDAGraphLiveness.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <set>

namespace {

using at::cuda::CUDAGraph;
using at::cuda::CUDAGraphInputError;

constexpr const char* kVariable = "TORCH_CUDA_GRAPH_LIVENESS";

at::Tensor filled(float value) {
  return at::full({256}, value).to(at::kCUDA);
}

bool holds(const at::Tensor& tensor, float value) {
  return tensor.cpu().eq(value).all().item<bool>();
}

uintptr_t addressOf(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data_ptr());
}

bool mentions(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

template <typename Error = CUDAGraphInputError, typename Action>
std::optional<Error> errorOf(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

bool isChecked(const CUDAGraph& graph) {
  return !errorOf<c10::Error>([&] { at::cuda::external_inputs(graph); });
}

struct Warnings final : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    texts.push_back(warning.msg());
  }

  std::vector<std::string> texts;
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

// A graph that copies x to out, through a temporary in the graph's pool. Copies
// work on the simulated device too.
struct Fixture {
  explicit Fixture(bool checked = true) {
    at::cuda::set_check_input_liveness(graph, checked);
  }

  void run() {
    out.copy_((x * 2).copy_(x));
  }

  void capture(at::cuda::MempoolId_t pool = {0, 0}) {
    run();
    out.copy_(filled(0));
    graph.capture_begin(pool);
    run();
    graph.capture_end();
  }

  std::optional<CUDAGraphInputError> replay() {
    return errorOf([&] { graph.replay(); });
  }

  at::Tensor x = filled(1);
  at::Tensor out = filled(0);
  CUDAGraph graph;
};

class PatchedGraph : public testing::Test {
  void SetUp() override {
    if (c10::cuda::device_count() == 0) {
      GTEST_SKIP() << "needs a CUDA device";
    }
    at::globalContext().lazyInitDevice(at::kCUDA);
    unsetenv(kVariable);
    c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool());
  }
};

TEST_F(PatchedGraph, LiveInputReplays) {
  Fixture f;
  f.capture();
  at::cuda::check_inputs(f.graph);
  f.graph.replay();
  EXPECT_TRUE(holds(f.out, 1));
  f.x.copy_(filled(5));
  f.graph.replay();
  EXPECT_TRUE(holds(f.out, 5));
}

TEST_F(PatchedGraph, ViewKeepsInputAlive) {
  Fixture f;
  f.capture();
  const at::Tensor view = f.x.slice(0, 8, 16);
  f.x.reset();
  f.graph.replay();
  EXPECT_TRUE(holds(f.out, 1));
}

TEST_F(PatchedGraph, FreedInputThrowsAndLaunchesNothing) {
  Fixture f;
  f.capture();
  const uintptr_t address = addressOf(f.x);
  f.x.reset();
  const auto error = f.replay();
  ASSERT_TRUE(error);
  EXPECT_EQ(error->findings().size(), 1);
  const auto& input = error->findings()[0].input;
  EXPECT_EQ(input.address, address);
  EXPECT_FALSE(input.alive);
  EXPECT_TRUE(
      mentions(error->msg(), "CUDA graph replay detected 1 dead tensor"));
  EXPECT_TRUE(mentions(error->msg(), "aten::mul"));
  EXPECT_TRUE(f.replay());
  EXPECT_TRUE(errorOf([&] { at::cuda::check_inputs(f.graph); }));
  EXPECT_TRUE(holds(f.out, 0));
}

TEST_F(PatchedGraph, ListsExternalInputs) {
  Fixture f;
  f.capture();
  std::multiset<uintptr_t> addresses;
  for (const auto& input : at::cuda::external_inputs(f.graph)) {
    EXPECT_TRUE(input.alive);
    EXPECT_EQ(input.size, f.x.nbytes());
    addresses.insert(input.address);
  }
  EXPECT_EQ(addresses, (std::multiset{addressOf(f.x), addressOf(f.out)}));
}

TEST_F(PatchedGraph, SharedPoolMayFreeItsOwn) {
  Fixture first;
  first.graph.capture_begin();
  at::Tensor between = first.x.clone();
  first.graph.capture_end();
  Fixture second;
  second.x = std::move(between);
  second.capture(first.graph.pool());
  second.x.reset();
  first.graph.replay();
  second.graph.replay();
  EXPECT_TRUE(holds(second.out, 1));
}

TEST_F(PatchedGraph, WarnModeWarnsOnceAndLaunches) {
  setenv(kVariable, "warn", 1);
  Fixture f(/*checked=*/false);
  f.capture();
  // The block stays cached, so the launch is harmless.
  f.x.reset();
  Warnings warnings;
  f.graph.replay();
  f.graph.replay();
  EXPECT_EQ(warnings.texts.size(), 1);
  EXPECT_TRUE(mentions(warnings.texts[0], "1 dead tensor"));
  EXPECT_TRUE(holds(f.out, 1));
}

TEST_F(PatchedGraph, VariableOverridesRequest) {
  for (const bool on : {false, true}) {
    setenv(kVariable, on ? "1" : "0", 1);
    Fixture f(/*checked=*/!on);
    f.capture();
    f.x.reset();
    EXPECT_EQ(f.replay().has_value(), on);
  }
}

TEST_F(PatchedGraph, WrongSettingThrowsBeforeCapturing) {
  setenv(kVariable, "sometimes", 1);
  Fixture f;
  EXPECT_TRUE(errorOf<c10::ValueError>([&] { f.graph.capture_begin(); }));
  EXPECT_EQ(
      c10::cuda::currentStreamCaptureStatusMayInitCtx(),
      c10::cuda::CaptureStatus::None);
}

TEST_F(PatchedGraph, MisplacedCallsKeepTheChecker) {
  Fixture f;
  f.run();
  f.graph.capture_begin();
  {
    const c10::cuda::CUDAStreamGuard other(c10::cuda::getDefaultCUDAStream());
    EXPECT_TRUE(errorOf<c10::Error>([&] { f.graph.capture_end(); }));
  }
  f.run();
  f.graph.capture_end();
  EXPECT_TRUE(errorOf<c10::Error>([&] { f.graph.capture_begin(); }));
  f.x.reset();
  EXPECT_TRUE(f.replay());
}

TEST_F(PatchedGraph, AFailedCaptureStopsObservingOps) {
  Fixture f;
  f.run();
  const c10::cuda::MempoolId_t unused_pool{0, 1 << 20};
  f.graph.capture_begin(unused_pool);
  f.run();
  EXPECT_TRUE(at::hasGlobalCallbacks());
  // The graph never hears of this end.
  cudaGraph_t nodes = nullptr;
  C10_CUDA_CHECK(
      cudaStreamEndCapture(c10::cuda::getCurrentCUDAStream(), &nodes));
  C10_CUDA_CHECK(cudaGraphDestroy(nodes));
  f.out.copy_(f.x);
  EXPECT_FALSE(at::hasGlobalCallbacks());
  EXPECT_FALSE(isChecked(f.graph));
  EXPECT_TRUE(errorOf<c10::Error>([&] { f.graph.replay(); }));
  c10::cuda::CUDACachingAllocator::endAllocateToPool(0, unused_pool);
}

TEST_F(PatchedGraph, ResetForgetsInputsAndKeepsRequest) {
  Fixture f;
  f.capture();
  f.x.reset();
  f.graph.reset();
  EXPECT_FALSE(isChecked(f.graph));
  f.x = filled(2);
  f.capture();
  f.graph.replay();
  EXPECT_TRUE(holds(f.out, 2));
  f.x.reset();
  EXPECT_TRUE(f.replay());
}

TEST_F(PatchedGraph, DeletedGraphLeavesNothingAtItsAddress) {
  std::optional<CUDAGraph> graph(std::in_place);
  const at::Tensor x = filled(1);
  for (const bool is_first : {true, false}) {
    if (is_first) {
      at::cuda::set_check_input_liveness(*graph, true);
    }
    graph->capture_begin();
    x.mul_(2);
    graph->capture_end();
    const std::weak_ptr checker = graph->checker();
    EXPECT_NE(checker.expired(), is_first);
    graph.emplace();
    EXPECT_TRUE(checker.expired());
  }
}

TEST_F(PatchedGraph, UncheckedGraphIsUntouched) {
  Fixture checked;
  checked.capture();
  Fixture f(/*checked=*/false);
  f.capture();
  EXPECT_FALSE(isChecked(f.graph));
  f.x.reset();
  const Warnings warnings;
  f.graph.replay();
  EXPECT_TRUE(holds(f.out, 1));
  EXPECT_TRUE(warnings.texts.empty());
}

TEST_F(PatchedGraph, ReleasedTypesKeepTheirFields) {
  Fixture f;
  f.capture();
  f.x.reset();
  const at::cuda::GraphFinding finding = f.replay()->findings().at(0);
  const at::cuda::GraphInput& input = finding.input;
  const auto& [id, address, size, device, memory, pool, alive, uses] = input;
  EXPECT_EQ(size, 1024);
  EXPECT_TRUE(device.is_cuda());
  EXPECT_FALSE(alive);
  EXPECT_EQ(toString(memory), "caching-allocator");
  EXPECT_EQ(uses.at(0).op, "aten::mul");
  EXPECT_EQ(uses.at(0).dtype, at::kFloat);
  EXPECT_EQ(finding.diagnosis->kind, "dead-input");
  EXPECT_EQ(toString(finding.holder.state), "cached");
  EXPECT_FALSE(nativeFrames(finding.event).empty());
  EXPECT_TRUE(pythonFrames(finding.event).empty());
}

} // namespace
