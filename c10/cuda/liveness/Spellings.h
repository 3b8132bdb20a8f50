#pragma once

#include <string_view>

// Every name that one of the core's verdicts depends on. PyTorch and CUDA offer
// no other way to tell these things, and may rename them in any release.
// test_cuda_graph_liveness_spellings.py then fails.
namespace c10::cuda::liveness::spelling {

// The function through which a storage frees its memory and lives on.
constexpr std::string_view kResize = "resize_bytes";
// The tensors that these make only borrow their memory. Their deleters are
// lambdas, whose types carry these names.
constexpr std::string_view kBorrowers =
    "cuda_array_interface|frombuffer|from_numpy";
// How the mangled names of ATen's kernels start. They show all their pointers.
constexpr std::string_view kAtenKernel = "_ZN2at";
// NCCL's kernels are passed that library's own memory, and its host functions
// touch no tensor.
constexpr std::string_view kNcclKernels = "ncclDev|ncclSym";
constexpr std::string_view kNcclLibrary = "libnccl.so";
// Autograd's threads launch while the thread that called backward() waits.
constexpr std::string_view kAutogradThread = "pt_autograd_";
// What comes before each node's handle in the driver's picture of a graph.
constexpr std::string_view kNodeHandle = "node handle";

// Whether the text contains any of the names, which '|' separates.
inline bool mentions(std::string_view text, std::string_view names) {
  const size_t bar = names.find('|');
  return text.find(names.substr(0, bar)) != text.npos ||
      (bar != names.npos && mentions(text, names.substr(bar + 1)));
}

} // namespace c10::cuda::liveness::spelling
