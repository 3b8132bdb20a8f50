#pragma once

#include <ATen/cuda/liveness/GraphChecker.h>
#include <torch/csrc/utils/pybind.h>

#include <vector>

namespace torch::cuda::liveness {

using CheckerClass = py::class_<
    c10::cuda::liveness::GraphChecker,
    std::shared_ptr<c10::cuda::liveness::GraphChecker>>;
using NoGil = py::call_guard<py::gil_scoped_release>;

// A layer defines one of these at namespace scope. Its function then runs once,
// when the bindings are made, to add bindings of its own.
struct C10_HIDDEN Layer {
  using Init = void (*)(py::module& bindings);

  explicit Layer(Init init) noexcept {
    all().push_back(init);
  }
  static std::vector<Init>& all() {
    static std::vector<Init> layers;
    return layers;
  }
};

} // namespace torch::cuda::liveness
