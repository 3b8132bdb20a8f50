#include <c10/cuda/liveness/Stacks.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include <gtest/gtest.h>

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  c10::cuda::liveness::setStackSources({torch::unwind::unwind});
  return RUN_ALL_TESTS();
}
