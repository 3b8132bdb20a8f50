#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/names/Modules.h>
#include <torch/csrc/cuda/liveness/strict/CallLog.h>

// What torch.cuda.graph_liveness.strict makes its guards with.
namespace torch::cuda::liveness {
namespace {

// The first address in the tensor at which the graph uses an input, or 0.
Address firstUse(const CallLog& graph, const at::Tensor& tensor) {
  const Address start = dataAddress(tensor);
  const auto at = std::lower_bound(graph.used.begin(), graph.used.end(), start);
  const bool may_hold = start != 0 && at != graph.used.end();
  return may_hold && *at - start < tensor.nbytes() ? *at : 0;
}

// Python must look into a wrapper, and tell of a sparse tensor.
bool mayBeUsed(const CallLog& graph, const at::Tensor& tensor) {
  return firstUse(graph, tensor) != 0 || !tensor.has_storage() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// Appends (module, registry, key, value) for each tensor that may be used, and
// for each child that was called or leads to either. Inner ones come first.
py::list findParts(const CallLog& graph, const py::list& roots) {
  py::list parts;
  ska::flat_hash_map<PyObject*, bool> matters;
  const Registries& in = Registries::get();
  const std::function<bool(py::handle)> visit = [&](py::handle module) {
    if (!isModule(module.ptr()) || !matters.emplace(module.ptr(), 0).second) {
      return matters[module.ptr()];
    }
    bool found = graph.modules.contains(py::int_(idOf(module)));
    for (auto where : {in.parameters, in.buffers, in.attributes, in.modules}) {
      forEachItem(module, where, [&](py::handle key, py::handle value) {
        if (isTensor(value.ptr())
                ? mayBeUsed(graph, THPVariable_Unpack(value.ptr()))
                : where.is(in.modules) && visit(value)) {
          parts.append(py::make_tuple(module, where, key, value));
          found = true;
        }
      });
    }
    return matters[module.ptr()] = found;
  };
  std::for_each(roots.begin(), roots.end(), visit);
  return parts;
}

void setGuards(CallLog& graph, py::object guards, py::handle snapshot) {
  graph.snapshot = snapshot.cast<decltype(graph.snapshot)>();
  graph.guards = std::move(guards);
  graph.modules.clear();
  graph.assigned.clear();
  graph.steps.clear();
  ++CallLog::generation;
}

std::shared_ptr<CallLog> openLog(PythonHandler& handler) {
  std::shared_ptr<CallLog> log(new CallLog(), [](CallLog* it) {
    destroyWithGil(std::unique_ptr<CallLog>(it));
  });
  CallLog::open(log);
  handler.observers.push_back(log);
  return log;
}

const Layer kGuardBindings([](py::module& module) {
  py::class_<CallLog, std::shared_ptr<CallLog>>(
      module, "Log", py::module_local())
      .def_readonly("modules", &CallLog::modules)
      .def_readonly("flags", &CallLog::flags)
      .def_readonly("assigned", &CallLog::assigned)
      .def_readonly("steps", &CallLog::steps)
      .def_readonly("ran_compiled_code", &CallLog::ran_compiled_code)
      .def("close", &CallLog::close)
      .def("first_use", &firstUse)
      .def("find_parts", &findParts)
      .def("set_guards", &setGuards);
  module.def("open_log", &openLog);
  module.def("report_calls_of", &reportCallsOf);
  module.def("look_up", &lookUp);
  module.def("freeze", &freeze, py::arg("value"), py::arg("depth") = 0);
});

} // namespace
} // namespace torch::cuda::liveness
