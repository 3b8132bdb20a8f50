#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

namespace torch::cuda::liveness {

// Keeps a copy of what each outermost ATen op writes on a GPU, on the calling
// thread and in its backward passes. A dispatch mode would change which ops
// run, and a copy to the host would wait for kernels.
class C10_HIDDEN EagerLog {
 public:
  struct Entry {
    std::string_view name;
    std::vector<std::vector<int64_t>> shapes;
    // Undefined where there was no room.
    std::vector<at::Tensor> copies;
  };

  // The copies take at most that many bytes. Only one log is open at a time.
  static bool open(size_t room);
  // Call it on the same thread.
  static std::vector<Entry> close();
};

} // namespace torch::cuda::liveness
