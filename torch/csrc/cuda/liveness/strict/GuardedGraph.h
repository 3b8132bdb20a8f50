#pragma once

#include <torch/csrc/cuda/liveness/strict/CallLog.h>
#include <torch/csrc/cuda/liveness/strict/Snapshot.h>

namespace torch::cuda::liveness {

// A strict graph's log, and then the guards that Python has made from it.
struct C10_HIDDEN GuardedGraph : CallLog {
  // Counts the graphs that have come or gone, since one can excuse another.
  static inline std::atomic<uint64_t> generation{0};
  ~GuardedGraph() override {
    ++generation;
  }

  // The addresses at which the graph uses its inputs, in order.
  std::vector<c10::cuda::liveness::Address> used;
  // For each guard: a weak reference, a path from it, and the frozen value.
  std::vector<std::tuple<py::object, Path, py::object>> snapshot;
  py::object guards;
  std::atomic<bool> has_guards{false};
};

} // namespace torch::cuda::liveness
