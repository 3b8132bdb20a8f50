#include <torch/csrc/cuda/GraphLiveness.h>

#include <ATen/cuda/CUDAGraphLiveness.h>
#include <ATen/cuda/liveness/record/Arguments.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Names.h>
#include <torch/csrc/cuda/liveness/Converter.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

py::dict inputsById(GraphChecker& checker) {
  const std::vector<Input> inputs = [&] {
    const py::gil_scoped_release no_gil;
    return checker.listInputs();
  }();
  Converter converter;
  py::dict converted;
  for (const Input& input : inputs) {
    converted[py::int_(input.id)] = converter.convert(input);
  }
  return converted;
}

bool needs(GraphChecker& checker, const at::Tensor& tensor) {
  bool is_needed = false;
  forEachPart(tensor, [&](const c10::TensorImpl& part) {
    const Address address =
        addressOf(*part.unsafe_storage().unsafeGetStorageImpl());
    is_needed |=
        checker.isCaptured() && checker.inputs().watched.liveInputAt(address);
  });
  return is_needed;
}

void addGap(GraphChecker& checker, std::string_view cause, std::string what) {
  checker.coverage().note({internName(cause), std::move(what), captureTrace()});
  if (checker.isCaptured()) {
    checker.warnOfGaps();
  }
}

void bindChecker(py::module& module) {
  const py::module_local local;
  py::class_<PythonHandler, std::shared_ptr<PythonHandler>>(
      module, "Handler", local)
      .def(py::init<py::object>());
  CheckerClass(module, "GraphChecker", local)
      .def("add_gap", addGap, NoGil())
      .def("check_now", &GraphChecker::checkNow, NoGil())
      .def("has_failed", &GraphChecker::hasFailed, NoGil())
      .def(
          "has_handler",
          [](GraphChecker& self, PythonHandler& handler) {
            return &self.handler() == &handler;
          })
      .def(
          "info",
          [](GraphChecker& self) { return Converter().convert(self.info()); })
      .def("inputs", inputsById)
      .def("is_blind", &GraphChecker::isBlind)
      .def("is_captured", &GraphChecker::isCaptured)
      .def("needs", needs, NoGil())
      .def("number", &GraphChecker::number)
      .def("raise_if_request_failed", &GraphChecker::throwIfRequestFailed);
  module.def(
      "replayed_graphs", [] { return PythonHandler::replayed_graphs.load(); });
  module.def("events_by_kind", [] {
    py::dict events;
    for (const CheckType& type : checkTypes()) {
      events[py::cast(type.kind)] = type.event;
    }
    return events;
  });
}

// Each keyword is a mode, of which only the words count.
Request requestOf(const std::vector<std::string>& keywords) {
  Request request{!keywords.empty()};
  for (const std::string& keyword : keywords) {
    Mode mode = parseMode(keyword, "check_input_liveness");
    TORCH_CHECK_VALUE(
        mode.scope == Mode::Scope::All && !mode.warns,
        c10::str(
            "check_input_liveness cannot be '",
            keyword,
            "'. Pass True or False, or call graph_liveness.set_mode()."));
    request.words.merge(mode.words);
  }
  return request;
}

void bindSettings(py::module& module) {
  module.def("set_mode", [](std::optional<std::string_view> text) {
    setMode(text ? std::optional(parseMode(*text, "The mode")) : std::nullopt);
  });
  module.def("get_mode", [] { return toString(currentMode()); });
  module.def("mode_for", [](const std::vector<std::string>& keywords) {
    try {
      return toString(requestOf(keywords).mode());
    } catch (const std::bad_alloc&) {
      if (!keywords.empty()) {
        throw;
      }
      // The graph still asks for a checker, which then reports as for C++.
      return std::string("off");
    }
  });
  module.def(
      "set_thread_request",
      [](const std::vector<std::string>& keywords,
         std::shared_ptr<PythonHandler> handler) {
        threadRequest() = requestOf(keywords);
        threadRequest().handler = std::move(handler);
      });
  module.def("rules_changed", &rulesChanged);
  module.def("watch_rules_variable", &watchRulesVariable);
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
  setStackSources(stackSources());
  const auto translate = [] {
    py::register_exception_translator(translateError);
  };
  translate();
  target.def("translate_errors_first", translate);
  bindChecker(target);
  bindSettings(target);
  target.def("note_storage_slice", [](const at::Storage& slice) {
    setBorrowingDeleter(slice.data_ptr().get_deleter());
  });
  for (const Layer::Init init : Layer::all()) {
    init(target);
  }
}

} // namespace torch::cuda::liveness
