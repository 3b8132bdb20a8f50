#include <torch/csrc/cuda/GraphLiveness.h>

#include <ATen/cuda/CUDAGraphLiveness.h>
#include <ATen/cuda/liveness/GraphChecker.h>
#include <ATen/cuda/liveness/Spellings.h>
#include <ATen/cuda/liveness/capture/Workspaces.h>
#include <ATen/cuda/liveness/checks/Check.h>
#include <c10/cuda/liveness/StackStore.h>
#include <torch/csrc/cuda/liveness/Converter.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/Modules.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;
using NoGil = py::call_guard<py::gil_scoped_release>;

py::dict inputsById(GraphChecker& checker) {
  const std::vector<Input> inputs = [&] {
    const py::gil_scoped_release no_gil;
    return checker.inputs();
  }();
  Converter converter;
  py::dict converted;
  for (const Input& input : inputs) {
    converted[py::int_(input.id)] = converter.convert(input);
  }
  return converted;
}

void bindChecker(py::module& module) {
  const py::module_local local;
  py::class_<PythonHandler, std::shared_ptr<PythonHandler>>(
      module, "Handler", local)
      .def(py::init<py::object>())
      .def("owners", &PythonHandler::owners);
  py::class_<GraphChecker, std::shared_ptr<GraphChecker>>(
      module, "GraphChecker", local)
      .def("check_now", &GraphChecker::checkNow, NoGil())
      .def("raise_if_request_failed", &GraphChecker::throwIfRequestFailed)
      .def("is_blind", &GraphChecker::isBlind)
      .def(
          "is_strict",
          [](GraphChecker& self) {
            // Before its first op, nothing else makes a graph need attention.
            return self.needsAttention() && !self.isBlind();
          })
      .def("number", &GraphChecker::number)
      .def(
          "info",
          [](GraphChecker& self) { return Converter().convert(self.info()); })
      .def(
          "needs",
          [](GraphChecker& self, const at::Tensor& tensor) {
            return self.needs(tensor);
          },
          NoGil())
      .def(
          "made_since_start",
          [](GraphChecker& self, const at::Tensor& tensor) {
            return self.madeSinceStart(tensor);
          },
          NoGil())
      .def(
          "made",
          [](GraphChecker& self, const at::Tensor& tensor) {
            return self.made(tensor);
          },
          NoGil())
      .def(
          "outputs",
          [](GraphChecker& self) {
            std::vector<std::tuple<Address, size_t, std::string>> outputs;
            for (const Allocation& each : self.outputs()) {
              outputs.emplace_back(each.address, each.size, each.device.str());
            }
            return outputs;
          },
          NoGil())
      .def("add_gap", &GraphChecker::addGap, NoGil())
      .def("count_launches", &GraphChecker::countLaunches)
      .def("generators", &GraphChecker::generators)
      .def(
          "note_launches",
          [](GraphChecker& self, const py::args&) { self.noteLaunches(); })
      .def("compare_with", &GraphChecker::compareWith, NoGil())
      .def(
          "set_handler",
          [](GraphChecker& self, std::shared_ptr<PythonHandler> handler) {
            self.setHandler(std::move(handler));
          },
          NoGil())
      .def("has_failed", &GraphChecker::hasFailed, NoGil())
      .def("is_captured", &GraphChecker::isCaptured)
      .def("inputs", inputsById)
      .def("addresses_born_after", &GraphChecker::addressesBornAfter);
  module.def("events_by_kind", [] {
    py::dict events;
    for (const CheckType* type : checkTypes()) {
      if (!type->kind.empty()) {
        events[py::cast(type->kind)] = type->event;
      }
    }
    return events;
  });
  module.def("expect_recapture_of", &GraphChecker::expectRecaptureOf);
  module.def(
      "release_with_own_workspaces", [](PoolId pool, py::handle release) {
        releaseWithOwnWorkspaces(pool, [&] { release(); });
      });
}

void bindSettings(py::module& module) {
  module.def("set_mode", [](std::optional<std::string_view> text) {
    setMode(text ? std::optional(parseMode(*text, "The mode")) : std::nullopt);
  });
  module.def("rules_changed", &rulesChanged);
  module.def("watch_rules_variable", &watchRulesVariable);
  module.def("get_mode", [] { return toString(currentMode()); });
  module.def("is_capture_checked", [](uint8_t request) {
    return modeForCapture(static_cast<Request>(request)) != Mode::Off;
  });
  module.def("set_thread_request", [](uint8_t request) {
    threadRequest() = static_cast<Request>(request);
  });
}

// For a graph that C++ code captured, which has no Python handler.
void translateError(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const at::cuda::CUDAGraphInputError& error) {
    Converter converter;
    const py::object graph = converter.convert(error.graph());
    py::list findings;
    for (const Finding& finding : error.findings()) {
      findings.append(converter.convert(finding).attr("_replace")(
          py::arg("graph") = graph));
    }
    const py::object type =
        py::module::import("torch.cuda").attr("CUDAGraphInputError");
    PyErr_SetObject(
        type.ptr(), type(error.what_without_backtrace(), findings).ptr());
  }
}

} // namespace

void initCheckerBindings(PyObject* module) {
  auto target = py::reinterpret_borrow<py::module>(module);
  setPythonWalker(pythonWalker());
  py::register_exception_translator(translateError);
  bindChecker(target);
  bindSettings(target);
  target.attr("INDUCTOR_GRAPH") = spelling::kInductorGraph;
  target.def("now", [] { return AllocationTable::global().now(); });
  target.def("names_by_address", &namesByAddress);
  target.def("data_address", py::overload_cast<py::handle>(&dataAddress));
  target.def("set_owner_classes", &setOwnerClasses);
  target.def(
      "find_instances", [](py::handle type) { return findInstances(type); });
  target.def("note_storage_slice", [](const at::Storage& slice) {
    setBorrowingDeleter(slice.data_ptr().get_deleter());
  });
  for (const Layer::Init init : Layer::all()) {
    init(target);
  }
}

} // namespace torch::cuda::liveness
