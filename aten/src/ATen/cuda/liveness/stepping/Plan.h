#pragma once

#include <ATen/cuda/liveness/Check.h>

// Groups a graph's nodes into steps, and says which tensors each one has.
namespace c10::cuda::liveness {

// A tensor that keeps no memory alive.
struct View {
  Address data = 0;
  Device device{DeviceType::CUDA};
  ScalarType dtype = ScalarType::Byte;
  DimVector sizes;
  DimVector strides;
  // The name of the op's argument. May be empty.
  std::string_view argument;
  // Nothing that it holds before the step has a meaning.
  bool is_fresh = false;
  // False for a block whose tensor was never seen.
  bool is_typed = true;
};

// The nodes that one op added in a row, or one node outside any op.
struct ReplayStep {
  // Positions in the record's handles, and in its nodes.
  Range pieces;
  std::vector<Index> nodes;
  // None outside any op. An ATen op stands for all that it calls.
  Index op = kNone;
  // No later step belongs to that op.
  bool ends_op = false;
  // It fills new memory with the default NaN, as deterministic mode does.
  bool has_blank_fill = false;
  // The autograd node that it ran in. Its trace is then that of the forward op.
  std::string_view backward;
  Use place;
  std::vector<View> inputs;
  // If no op tells which are written, all that its nodes are given.
  std::vector<View> outputs;
  // Blocks of the graph's pool that are new here, and hold nothing of use yet.
  std::vector<BlockPtr> births;
};

// What the record lacks, and the capture's observers have seen.
struct Sights {
  // The tensors of kernels outside any op, by the time at which those were
  // noticed, and by their own address.
  std::map<std::pair<Tick, Address>, View> tensors;
  // Where the forward op of each autograd node ran.
  std::map<Index, Trace> forwards;
  // The ops that only fill new memory with NaN.
  std::set<Index> blank_fills;
};

std::vector<ReplayStep> planSteps(
    const CapturedGraph& graph,
    const Sights& sights);

// The outermost of the ATen ops that lead straight to this one, or else itself.
Index rootOf(const Record& record, Index op);
// Its results on a GPU, and then the other arguments that it writes there.
TORCH_CUDA_CPP_API std::vector<View> outputsOf(const Record& record, Index op);
TORCH_CUDA_CPP_API bool writesArgument(const OpType& type, size_t argument);

} // namespace c10::cuda::liveness
