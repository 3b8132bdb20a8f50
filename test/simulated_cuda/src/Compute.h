#pragma once

#include "Stream.h"

#include <string_view>

namespace simulated_cuda {

// What the kernel does to memory when it runs. It is empty for all kernels but
// those that compare contiguous floats or doubles with a number, which is how
// optimizers validate a hyperparameter in a CUDA tensor.
std::function<void()> effectOf(std::string_view kernel, const KernelLaunch&);

} // namespace simulated_cuda
