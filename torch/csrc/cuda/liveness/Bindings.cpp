#include <torch/csrc/cuda/GraphLiveness.h>

#include <ATen/cuda/liveness/Strays.h>
#include <ATen/cuda/liveness/Tracker.h>
#include <c10/cuda/liveness/BlindSpots.h>
#include <c10/cuda/liveness/StackStore.h>
#include <c10/util/Type.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/cuda/liveness/LaunchScreen.h>
#include <torch/csrc/cuda/liveness/Modules.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>

#ifndef TORCH_GRAPH_LIVENESS_ADDON
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/CUDAGraphLiveness.h>
#endif

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace at::cuda::liveness;
using NoGil = py::call_guard<py::gil_scoped_release>;

std::vector<at::Tensor> findPythonTensors() {
  std::vector<at::Tensor> tensors;
  if (Py_IsInitialized() == 0) {
    return tensors;
  }
  const py::gil_scoped_acquire gil;
  for (const py::handle object : findInstances(THPVariableClass)) {
    // On 2.6 the object can outlast the tensor's last reference, for as long as
    // the thread that dropped it waits for the GIL.
    const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>
        weak(THPVariable_Unpack(object.ptr()).getIntrusivePtr());
    if (auto alive = weak.lock()) {
      tensors.emplace_back(std::move(alive));
    }
  }
  return tensors;
}

py::object decode(std::string_view text) {
  const auto size = static_cast<Py_ssize_t>(text.size());
  PyObject* result = PyUnicode_DecodeUTF8(text.data(), size, "surrogatepass");
  if (result == nullptr) {
    PyErr_Clear();
    result = PyUnicode_DecodeUTF8(text.data(), size, "backslashreplace");
  }
  return py::reinterpret_steal<py::object>(result);
}

py::list toPython(const std::vector<Frame>& frames) {
  py::list result;
  for (const Frame& frame : frames) {
    result.append(
        py::make_tuple(decode(frame.file), frame.line, decode(frame.function)));
  }
  return result;
}

// c10::demangle would read a kernel named "f" as the type float.
py::object kernelName(const Use& use) {
  const std::string name(use.kernel);
  return decode(name.rfind("_Z", 0) == 0 ? c10::demangle(name.c_str()) : name);
}

void bindResults(py::module& module) {
  const py::module_local local;
  py::class_<Trace>(module, "Trace", local)
      .def_property_readonly(
          "key",
          [](const Trace& trace) {
            return std::pair(
                reinterpret_cast<Address>(trace.python),
                reinterpret_cast<Address>(trace.native));
          })
      .def("python", [](const Trace& t) { return toPython(pythonFrames(t)); })
      .def("native", [](const Trace& t) { return toPython(nativeFrames(t)); });
  py::class_<Use>(module, "Use", local)
      .def_readonly("address", &Use::address)
      .def_readonly("trace", &Use::trace)
      .def_readonly("exact_trace", &Use::exact_trace)
      .def_property_readonly("op", [](const Use& u) { return decode(u.op); })
      .def_property_readonly("kernel", kernelName)
      .def_property_readonly(
          "evidence", [](const Use& use) { return toString(use.evidence); })
      .def_property_readonly(
          "shape",
          [](const Use& use) {
            return std::vector<int64_t>(use.shape.begin(), use.shape.end());
          })
      .def_property_readonly("dtype", [](const Use& use) -> py::object {
        if (use.dtype == c10::ScalarType::Undefined) {
          return py::none();
        }
        return py::reinterpret_borrow<py::object>(
            reinterpret_cast<PyObject*>(getTHPDtype(use.dtype)));
      });
  py::class_<Input>(module, "Input", local)
      .def_readonly("id", &Input::id)
      .def_readonly("address", &Input::address)
      .def_readonly("size", &Input::size)
      .def_readonly("alive", &Input::alive)
      .def_readonly("uses", &Input::uses)
      .def_property_readonly(
          "device", [](const Input& input) { return input.device.str(); })
      .def_property_readonly(
          "memory", [](const Input& input) { return toString(input.memory); });
  py::class_<Holder>(module, "Holder", local)
      .def_readonly("address", &Holder::address)
      .def_readonly("size", &Holder::size)
      .def_readonly("allocated_at", &Holder::allocated_at)
      .def_property_readonly(
          "state", [](const Holder& holder) { return toString(holder.state); });
  py::class_<Diagnosis>(module, "Diagnosis", local)
      .def_readonly("kind", &Diagnosis::kind)
      .def_readonly("cause", &Diagnosis::cause)
      .def_readonly("problem", &Diagnosis::problem)
      .def_readonly("hint", &Diagnosis::hint);
  py::class_<Finding>(module, "Finding", local)
      .def_readonly("input", &Finding::input)
      .def_readonly("event", &Finding::event)
      .def_readonly("holder", &Finding::holder)
      .def_property_readonly(
          "diagnosis", [](const Finding& found) { return *found.diagnosis; });
}

void bindTracker(py::module& module) {
  py::class_<Tracker, std::shared_ptr<Tracker>>(
      module, "Tracker", py::module_local(), py::buffer_protocol())
      // Reading a memoryview is several times faster than calling a binding.
      .def_buffer([](const Tracker& tracker) {
        static_assert(sizeof(std::atomic<bool>) == 1);
        return py::buffer_info(
            reinterpret_cast<const uint8_t*>(&tracker.needsAttention()), 1);
      })
      .def_property_readonly(
          "mode", [](const Tracker& self) { return toString(self.mode()); })
      .def("stop_observing", &Tracker::stopObserving, NoGil())
      .def("finish", &Tracker::finish, NoGil())
      .def("hold_pool", &Tracker::holdPool, NoGil())
      .def("inputs", &Tracker::inputs, NoGil())
      .def("newest_input", &Tracker::newestInput)
      .def("all_findings", &Tracker::allFindings, NoGil())
      .def("new_findings", &Tracker::newFindings, NoGil())
      .def("dismiss", &Tracker::dismiss, NoGil())
      .def("screen_launch", screenLaunch)
      .def("clear_for_launch", &Tracker::clearForLaunch)
      .def("launched", &Tracker::launched, NoGil());

#ifdef TORCH_GRAPH_LIVENESS_ADDON
  // A stock CUDAGraph calls no hook, so Python drives the tracker.
  module.def("start_tracker", [](std::string_view mode, PoolId pool) {
    const py::gil_scoped_release no_gil;
    return std::make_shared<Tracker>(parseMode(mode, "The mode"), pool);
  });
#else
  module.def("request_checking", &at::cuda::set_check_input_liveness, NoGil());
  module.def("tracker_of", &trackerOf);
  module.def("drop_tracker", &onReset, NoGil());
#endif
}

void bindSettings(py::module& module) {
  module.def("set_mode", [](std::optional<std::string_view> text) {
    setMode(text ? std::optional(parseMode(*text, "The mode")) : std::nullopt);
  });
  module.def("get_mode", [] { return toString(currentMode()); });
  module.def("mode_for_capture", [](bool requested) {
    return toString(modeForCapture(requested));
  });
}

} // namespace

void initBindings(PyObject* module) {
  auto target = py::reinterpret_borrow<py::module>(module);
  setPythonWalker(walkPythonStack);
  setTensorFinder(findPythonTensors);
  bindResults(target);
  bindTracker(target);
  bindSettings(target);
  initModuleBindings(target);
  target.def("now", [] { return Ledger::global().now(); });
  target.def("capture_trace", &captureTrace);
  target.def("warn_of_blind_spots", wrap_pybind_function(&warnOfBlindSpots));
}

} // namespace torch::cuda::liveness
