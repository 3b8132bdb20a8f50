#pragma once

#include <ATen/cuda/liveness/Handler.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <memory>

namespace torch::cuda::liveness {

// Safe on a daemon thread while the interpreter exits.
py::object callMethod(
    py::handle object,
    const char* method,
    const py::tuple& arguments);

// Makes every replay report again the findings that it has been let past.
void rulesChanged();
// The same happens whenever this one environment variable changes.
void watchRulesVariable(const std::string& name);

// Passes a graph's findings to a Reporter in torch.cuda.graph_liveness. Its
// overrides take the GIL themselves.
class C10_HIDDEN PythonHandler final : public c10::cuda::liveness::Handler {
 public:
  explicit PythonHandler(py::object reporter);
  C10_DISABLE_COPY_AND_ASSIGN(PythonHandler);
  ~PythonHandler() override;

  bool report(
      std::vector<c10::cuda::liveness::Finding> findings,
      const c10::cuda::liveness::GraphInfo& graph,
      c10::cuda::liveness::Action action) override;
  size_t rulesVersion() override;
  void onFirstReplay() override {
    ++replayed_graphs;
  }
  void warn(const c10::cuda::liveness::CoverageGap& gap) override;

  static inline std::atomic<size_t> replayed_graphs{0};

 private:
  std::unique_ptr<py::object> reporter_;
};

} // namespace torch::cuda::liveness
