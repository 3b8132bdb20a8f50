#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/utils/pybind.h>

namespace torch::cuda::liveness {

// The names of the methods through which modules and optimizers run.
constexpr const char* kModuleCall = "_wrapped_call_impl";
constexpr const char* kModuleForward = "forward";
constexpr const char* kOptimizerStep = "step";

// The first argument of each running function that has one of these names,
// innermost first. It can be any object. This needs the GIL, and uses only
// CPython's public interface.
c10::SmallVector<py::object, 8> findCallers(c10::ArrayRef<const char*> names);

} // namespace torch::cuda::liveness
