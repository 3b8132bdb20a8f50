#pragma once

#include <torch/csrc/python_headers.h>

#include <c10/cuda/liveness/Stacks.h>

#include <memory>

namespace torch::cuda::liveness {

// False once the interpreter has begun to exit.
bool canUsePython();

// Touches far less memory than py::gil_scoped_acquire, which a replay feels.
struct Gil {
  ~Gil() {
    PyGILState_Release(state);
  }
  const PyGILState_STATE state = PyGILState_Ensure();
};

// Leaks the object if it is too late for that.
template <typename Object>
void destroyWithGil(std::unique_ptr<Object> object) {
  if (Object* owned = object.release(); canUsePython()) {
    const Gil gil;
    delete owned;
  }
}

// Python's stacks, and PyTorch's fast unwinder for those of C++.
c10::cuda::liveness::StackSources stackSources();

} // namespace torch::cuda::liveness
