#pragma once

#include <ATen/cuda/liveness/Handler.h>
#include <torch/csrc/cuda/liveness/CallLog.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>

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

// Passes a graph's findings to a Reporter in torch.cuda.graph_liveness, and
// shows the checker what Python holds. Its overrides take the GIL themselves.
class C10_HIDDEN PythonHandler final : public c10::cuda::liveness::Handler {
 public:
  PythonHandler(py::object reporter, const py::list& owners);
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

  // The modules and optimizers that it was given, and those whose calls used an
  // input. Of nested modules, only the outermost.
  py::list owners() const;
  // For a strict graph, by id: weak references to the modules that ran or hold
  // one of its inputs, and to those above them.
  py::dict modulesOf(c10::ArrayRef<c10::cuda::liveness::Input> inputs);
  py::handle reporter() const {
    return objects_->reporter;
  }
  CallLog& calls() {
    return objects_->calls;
  }

 private:
  void noteOwner(py::handle owner);

  struct Objects {
    py::object reporter;
    // Weak references, by id.
    py::dict owners;
    CallLog calls;
    py::object modules;
  };
  std::unique_ptr<Objects> objects_;
  std::atomic<PyObject*> last_called_{nullptr};
  std::atomic<PyObject*> last_stepped_{nullptr};
};

} // namespace torch::cuda::liveness
