#include "Fixtures.h"

#include <c10/cuda/liveness/Stacks.h>
#include <torch/csrc/profiler/unwind/unwind.h>

namespace c10::cuda::liveness::test {

// These are exported, so that their frames have names. The tests are built
// without optimization, which keeps them on the stack.
Trace fromDepth(int depth) {
  return depth == 0 ? captureTrace() : fromDepth(depth - 1);
}

Trace fromTheLeft() {
  return fromDepth(3);
}

Trace fromTheRight() {
  return fromDepth(3);
}

void resize_bytes(function_ref<void()> work) {
  work();
}

namespace {

bool passesThrough(const Trace& trace, std::string_view function) {
  const std::vector<Frame> frames = nativeFrames(trace);
  return std::any_of(frames.begin(), frames.end(), [&](const Frame& frame) {
    return frame.function.find(function) != std::string::npos;
  });
}

TEST(Stacks, EachTraceShowsItsOwnCallSite) {
  std::vector<Trace> traces;
  for (int round = 0; round < 3; ++round) {
    traces.push_back(fromTheLeft());
    traces.push_back(fromTheRight());
  }
  for (size_t i = 0; i < traces.size(); ++i) {
    EXPECT_EQ(passesThrough(traces[i], "fromTheLeft"), (i % 2 == 0));
    EXPECT_EQ(passesThrough(traces[i], "fromTheRight"), (i % 2 == 1));
  }
}

TEST(Stacks, ADeepStackIsCut) {
  EXPECT_TRUE(passesThrough(fromDepth(1), "fromDepth"));
  EXPECT_TRUE(fromDepth(900).native->size() < 100);
}

// Stands at `line`, which reads as negative without the GIL.
struct FakePython {
  using Stack = std::shared_ptr<const PythonStack>;

  FakePython() {
    setStackSources(
        {torch::unwind::unwind,
         []() -> Stack {
           return line != 0 ? std::make_shared<AtLine>(line)
                            : throw std::bad_alloc();
         },
         []() -> Stack { return std::make_shared<AtLine>(-line); }});
  }
  C10_DISABLE_COPY_AND_ASSIGN(FakePython);
  ~FakePython() {
    setStackSources({torch::unwind::unwind});
  }

  static inline int line = 0;
};

TEST(Stacks, PythonFramesAreReadAgainAtOneNativeSite) {
  EXPECT_EQ(captureTrace().python, nullptr);
  const FakePython python;
  for (const int line : {1, 2, 1}) {
    FakePython::line = line;
    EXPECT_EQ(pythonFrames(captureTrace()).at(0).line, line);
  }
  EXPECT_EQ(captureTrace(/*with_cpp=*/false).native, nullptr);
}

TEST(Stacks, AFreeDoesNotTakeTheGil) {
  const FakePython python;
  FakePython::line = 7;
  Machine m;
  m.graph.add(m.allocate(0), {});
  m.table.freed(at(0));
  EXPECT_EQ(pythonFrames(findingsOf(m.graph).at(0).event).at(0).line, -7);
}

TEST(Stacks, ThereAreNoneOnceMemoryHasRunOut) {
  const FakePython python;
  FakePython::line = 0;
  EXPECT_EQ(captureTrace().python, nullptr);
}

TEST(Stacks, AResizeIsRecognizedByItsStack) {
  for (const bool regrown : {false, true}) {
    Machine m;
    m.graph.add(m.allocate(0), {});
    resize_bytes([&] { m.table.freed(at(0)); });
    EXPECT_EQ(findingsOf(m.graph).at(0).diagnosis->cause, "resized");
    if (regrown) {
      resize_bytes([&] { m.table.allocated(units(0)); });
    } else {
      m.table.allocated(units(0));
    }
    EXPECT_EQ(deadIn(m.graph).empty(), regrown);
  }
}

} // namespace
} // namespace c10::cuda::liveness::test
