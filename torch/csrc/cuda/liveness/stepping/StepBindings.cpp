#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/cuda/liveness/Converter.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/stepping/EagerLog.h>
#include <torch/csrc/cuda/liveness/stepping/LaunchSpotter.h>

// What torch.cuda.graph_liveness.stepping runs a replay with.
namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

class PythonDriver final : public Stepper::Driver {
 public:
  explicit PythonDriver(py::object driver)
      : driver_(std::make_unique<py::object>(std::move(driver))) {}
  C10_DISABLE_COPY_AND_ASSIGN(PythonDriver);
  ~PythonDriver() override {
    destroyWithGil(std::move(driver_));
  }

  bool drive(Stepper::Replay replay) override {
    const py::gil_scoped_acquire gil;
    return call("drive", py::make_tuple(replay)).cast<bool>();
  }
  std::map<Address, std::string> names() override {
    const py::gil_scoped_acquire gil;
    return call("names", py::tuple()).cast<std::map<Address, std::string>>();
  }

 private:
  // Dynamo would compile our frames, in a replay inside a compiled function.
  py::object call(const char* method, const py::tuple& arguments) {
    const py::object set_evaluator =
        py::module::import("torch._C._dynamo.eval_frame")
            .attr("set_eval_frame");
    const py::object evaluator = set_evaluator(py::none());
    const auto restore = c10::make_scope_exit([&] {
      Py_XDECREF(PyObject_CallOneArg(set_evaluator.ptr(), evaluator.ptr()));
    });
    return callMethod(*driver_, method, arguments);
  }

  std::unique_ptr<py::object> driver_;
};

at::Tensor tensorOf(const View& view) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return at::for_blob(reinterpret_cast<void*>(view.data), view.sizes)
      .strides(view.strides)
      .options(at::TensorOptions(view.dtype).device(view.device))
      .target_device(view.device)
      .make_tensor();
}

// A Use for each of the step's kernels, or one if it has none.
py::object usesOf(const GraphChecker& checker, const ReplayStep& step) {
  Input input;
  for (const Index node : step.nodes) {
    if (const auto kernel = checker.record().nodes[node].kernel;
        !kernel.empty()) {
      input.uses.emplace_back(step.place).kernel = kernel;
    }
  }
  if (input.uses.empty()) {
    input.uses.push_back(step.place);
  }
  return Converter().convert(input).attr("uses");
}

// The position, the name and the shapes of each op that an EagerLog would have.
auto outermostOps(const GraphChecker& checker) {
  const Record& record = checker.record();
  using Shapes = decltype(EagerLog::Entry::shapes);
  std::vector<std::tuple<Index, std::string_view, Shapes>> ops;
  for (Index i = 0; i < record.ops.size(); ++i) {
    const Op& op = record.ops[i];
    if (op.kind != OpKind::Aten || op.is_in_aten_op || !op.is_captured ||
        op.type->role == OpType::Role::Allocates) {
      continue;
    }
    Shapes shapes;
    for (const View& view : outputsOf(record, i)) {
      shapes.emplace_back(view.sizes.begin(), view.sizes.end());
    }
    if (!shapes.empty()) {
      ops.emplace_back(i, op.type->name, std::move(shapes));
    }
  }
  return ops;
}

void bindSteps(py::module& module) {
  const py::module_local local;
  py::class_<View>(module, "View", local)
      .def_readonly("address", &View::data)
      .def_readonly("argument", &View::argument)
      .def_readonly("is_fresh", &View::is_fresh)
      .def_readonly("is_typed", &View::is_typed)
      .def("tensor", tensorOf);
  py::class_<ReplayStep>(module, "Step", local)
      .def_readonly("op", &ReplayStep::op)
      .def_readonly("ends_op", &ReplayStep::ends_op)
      .def_readonly("has_blank_fill", &ReplayStep::has_blank_fill)
      .def_readonly("backward", &ReplayStep::backward)
      .def_readonly("inputs", &ReplayStep::inputs)
      .def_readonly("outputs", &ReplayStep::outputs)
      .def("is_whole", [](const ReplayStep& it) { return it.nodes.empty(); })
      .def("births", [](const ReplayStep& step) {
        std::vector<std::tuple<Address, size_t, c10::Device, bool>> births;
        births.reserve(step.births.size());
        for (const BlockPtr& it : step.births) {
          births.emplace_back(it->address, it->size, it->device, it->died != 0);
        }
        return births;
      });
  py::class_<Stepper>(module, "Stepper", local)
      .def(
          "set_driver",
          [](Stepper& self, py::object driver) {
            self.setDriver(std::make_unique<PythonDriver>(std::move(driver)));
          })
      .def(
          "steps", &Stepper::steps, py::return_value_policy::reference_internal)
      .def("is_at", &Stepper::isAt, NoGil())
      .def("run_up_to", &Stepper::runUpTo, NoGil())
      .def("finish", &Stepper::finish, NoGil());
  py::reinterpret_borrow<CheckerClass>(module.attr("GraphChecker"))
      .def(
          "stepper",
          [](GraphChecker& it) {
            return static_cast<Stepper*>(it.find(kCudaFault));
          },
          py::return_value_policy::reference_internal)
      .def("uses_of", usesOf)
      .def("outermost_ops", outermostOps);
}

const Layer kStepBindings([](py::module& module) {
  bindSteps(module);
  py::class_<LaunchSpotter, std::shared_ptr<LaunchSpotter>>(
      module, "LaunchSpotter", py::module_local())
      .def(py::init([](PythonHandler& handler) {
        auto spotter = std::make_shared<LaunchSpotter>();
        handler.observers.push_back(spotter);
        return spotter;
      }))
      // A program that restores its profile function then calls it.
      .def("__call__", [](py::handle self, const py::args&) {
        LaunchSpotter::install(self);
      });
  module.def("open_eager_log", &EagerLog::open);
  module.def("close_eager_log", [] {
    py::list entries;
    for (const auto& [name, shapes, copies] : EagerLog::close()) {
      entries.append(py::make_tuple(name, shapes, copies));
    }
    return entries;
  });
  module.def("set_all_bits", [](Address address, size_t size) {
    C10_CUDA_CHECK(cudaMemsetAsync(
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        reinterpret_cast<void*>(address),
        0xFF,
        size,
        c10::cuda::getCurrentCUDAStream()));
  });
});

} // namespace
} // namespace torch::cuda::liveness
