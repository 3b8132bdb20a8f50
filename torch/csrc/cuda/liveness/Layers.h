#pragma once

#include <torch/csrc/utils/pybind.h>

#include <vector>

namespace torch::cuda::liveness {

// A layer defines one of these at namespace scope. Its function then runs once,
// when the bindings are made, to add bindings and checks of its own.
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
