#pragma once

#include <ATen/cuda/liveness/Handler.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>

namespace torch::cuda::liveness {

// Safe on a daemon thread while the interpreter exits.
py::object callMethod(
    py::handle object,
    const char* method,
    const py::tuple& arguments);

// Makes every replay report again the findings that it has been let past.
void rulesChanged();
// The same happens whenever this environment variable changes.
void watchRulesVariable(std::string name);

// Through this a layer follows one capture. See Handler::onOp().
class C10_HIDDEN OpListener {
 public:
  virtual ~OpListener() = default;
  virtual void onOp(
      const c10::cuda::liveness::Trace& at,
      std::optional<bool> training) = 0;
};

// Passes a graph's findings to a Reporter in torch.cuda.graph_liveness, and
// shows the checker what Python holds. Its overrides take the GIL themselves.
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
  void warn(const c10::cuda::liveness::CoverageGap& gap) override;
  void onNewInput() override;
  void onOp(const c10::cuda::liveness::Trace& at, std::optional<bool> training)
      override;
  std::vector<at::TensorBase> findTensors(bool only_young) override;

  // The modules and optimizers whose calls used an input. Of nested modules,
  // only the outermost.
  py::list owners() const;

  // Set it before the graph gets this handler. It may be null.
  std::shared_ptr<OpListener> listener;

 private:
  void noteOwner(py::handle owner);

  struct Objects {
    py::object reporter;
    // Weak references, by id.
    py::dict owners;
  };
  std::unique_ptr<Objects> objects_;
};

} // namespace torch::cuda::liveness
