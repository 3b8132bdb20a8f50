#pragma once

#include <c10/cuda/CUDAGraphInputs.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/utils/pybind.h>

#include <mutex>
#include <optional>

namespace torch::cuda::liveness {

// The modules and optimizers that ran ops in a strict capture. It runs inside
// those ops, so it runs no Python code. Create and destroy it with the GIL.
class C10_HIDDEN CallLog {
 public:
  // See Handler::onOp(). It takes the GIL for each new chain of callers.
  void noteOp(
      const c10::cuda::liveness::Trace& trace,
      std::optional<bool> training);

  // The rest needs the GIL. All are by the id of the module or optimizer.
  // Weak references, outermost first.
  py::dict modules;
  // What an op that the module called itself was told of training.
  py::dict training_flags;
  // A weak reference, and how the optimizer was at its first op: a copy of each
  // group, whether each had a gradient, and by the id of each parameter the
  // keys of its state.
  py::dict optimizers;
  // Where each ran its first op, or the one that was told of training.
  ska::flat_hash_map<uintptr_t, c10::cuda::liveness::Trace> traces;

 private:
  void noteOptimizer(py::handle optimizer);

  std::mutex mutex_;
  // The hashes of those chains.
  ska::flat_hash_set<size_t> seen_;
};

} // namespace torch::cuda::liveness
