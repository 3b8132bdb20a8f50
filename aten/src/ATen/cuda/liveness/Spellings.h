#pragma once

#include <c10/cuda/liveness/Spellings.h>

// The same for the kernels, threads and frames that a verdict depends on.
namespace c10::cuda::liveness::spelling {

// How the mangled names of ATen's kernels start. These show all their pointers.
constexpr std::string_view kAtenKernel = "_ZN2at";
// NCCL's kernels are passed that library's own memory, which no tensor owns.
constexpr std::array<std::string_view, 2> kNcclKernels{"ncclDev", "ncclSym"};
// The library whose host functions touch no tensor.
constexpr std::array<std::string_view, 1> kNcclLibraries{"libnccl.so"};
// The autograd node that fills a leaf's .grad.
constexpr std::string_view kAccumulateGrad = "torch::autograd::AccumulateGrad";

// How the names of autograd's threads start. They launch while the thread that
// called backward() waits.
constexpr std::string_view kAutogradThread = "pt_autograd_";
// The method whose `self` may be an optimizer.
constexpr std::string_view kOptimizerStep = "step";
// The same for a module, which a program can call past Module.__call__.
constexpr std::string_view kModuleForward = "forward";
// The autograd node that replays the backward graph of make_graphed_callables.
constexpr std::string_view kGraphedBackward = "GraphedBackward";

// Inductor's module, and its node's list of the addresses that it checks before
// each replay.
constexpr std::array<std::string_view, 2> kInductorGraph{
    "torch._inductor.cudagraph_trees",
    "static_input_data_ptrs"};

} // namespace c10::cuda::liveness::spelling
