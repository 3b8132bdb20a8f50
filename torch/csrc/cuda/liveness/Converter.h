#pragma once

#include <c10/cuda/CUDAGraphInputs.h>
#include <torch/csrc/utils/pybind.h>

#include <map>

namespace torch::cuda::liveness {

using c10::cuda::liveness::Finding;
using c10::cuda::liveness::Input;

// Makes the tuples of torch.cuda.graph_liveness, for one report or listing. It
// symbolizes each distinct stack once.
class C10_HIDDEN Converter {
 public:
  py::object convert(const Input& input, const std::string& name = "");
  // The calling thread's stack is the replay's.
  py::object convert(const Finding& finding);
  py::object convert(const c10::cuda::liveness::CoverageGap& gap);
  py::object convert(const c10::cuda::liveness::GraphInfo& graph);
  py::tuple convert(const std::vector<c10::cuda::liveness::Frame>& frames);

 private:
  py::object convert(const c10::cuda::liveness::Trace& trace);

  const py::module types_ = py::module::import("torch.cuda.graph_liveness");
  c10::cuda::liveness::Trace here_;
  std::map<std::pair<const void*, const void*>, py::object> stacks_;
  // So that no other stack takes the address of a key above.
  std::vector<c10::cuda::liveness::Trace> converted_;
};

} // namespace torch::cuda::liveness
