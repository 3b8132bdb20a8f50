#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/utils/pybind.h>

namespace torch::cuda::liveness {

// The names of the methods through which modules and optimizers run.
constexpr std::string_view kModuleCall = "_wrapped_call_impl";
constexpr std::string_view kModuleForward = "forward";
constexpr std::string_view kOptimizerStep = "step";

// The first argument of each running function that has one of these names,
// innermost first, and then that of the outermost one that has the last name.
// Each can be any object. This needs the GIL, and uses only CPython's public
// interface.
c10::SmallVector<py::object, 8> findCallers(
    c10::ArrayRef<std::string_view> names,
    std::string_view outermost = {});

} // namespace torch::cuda::liveness
