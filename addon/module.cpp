#include <c10/cuda/liveness/Ledger.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/cuda/GraphLiveness.h>
#include <torch/csrc/cuda/liveness/LaunchScreen.h>
#include <torch/csrc/utils/pybind.h>

// A launch leaves the caches cold, and then even a short Python wrapper costs
// microseconds. So CUDAGraph.replay is a C method, the twin of the wrapper in
// graphs.py, and runs Python only for a graph that may have a fault.
namespace {

using at::cuda::liveness::Tracker;
using torch::cuda::liveness::SlotWatcher;

struct Replay {
  const std::atomic<int>* alerts = nullptr;
  PyObject* stock = nullptr;
  PyObject* wrapper = nullptr;
  PyObject* tracker_attribute = nullptr;
  PyObject* screen_attribute = nullptr;
} replay;

// A strict graph's checks. In a capsule, which is faster to open than a class.
struct Screen {
  Tracker* tracker;
  SlotWatcher* slots;
  py::tuple owners;
};

py::capsule makeScreen(const py::object& tracker, const py::object& slots) {
  return {
      new Screen{
          &tracker.cast<Tracker&>(),
          &slots.cast<SlotWatcher&>(),
          py::make_tuple(tracker, slots)},
      [](void* screen) { delete static_cast<Screen*>(screen); }};
}

PyObject* replayWhileAlert(py::handle graph) {
  // Both are held, since another thread may reset the graph.
  const py::object tracker = graph.attr(replay.tracker_attribute);
  if (tracker.is_none()) {
    return PyObject_CallOneArg(replay.stock, graph.ptr());
  }
  const py::object capsule = tracker.attr(replay.screen_attribute);
  if (capsule.is_none()) {
    return PyObject_CallOneArg(replay.wrapper, graph.ptr());
  }
  const Screen& screen = *py::capsule(capsule).get_pointer<Screen>();
  if (auto findings = screenLaunch(*screen.tracker, *screen.slots)) {
    tracker.attr("look_into")(std::move(*findings));
  }
  PyObject* result = PyObject_CallOneArg(replay.stock, graph.ptr());
  if (result != nullptr) {
    const py::gil_scoped_release no_gil;
    screen.tracker->launched();
  }
  return result;
}

PyObject* replayMethod(PyObject* graph, PyObject* /*unused*/) {
  if (*replay.alerts == 0) {
    return PyObject_CallOneArg(replay.stock, graph);
  }
  try {
    return replayWhileAlert(graph);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

py::object makeReplayMethod(
    const py::type& graph_class,
    py::object stock,
    py::object wrapper) {
  static PyMethodDef definition{
      "replay",
      replayMethod,
      METH_NOARGS,
      "replay($self, /)\n--\n\nReplay the CUDA work captured by this graph."};
  replay = {
      &c10::cuda::liveness::Ledger::global().alerts(),
      stock.release().ptr(),
      wrapper.release().ptr(),
      PyUnicode_InternFromString("_tracker"),
      PyUnicode_InternFromString("screen")};
  return py::reinterpret_steal<py::object>(PyDescr_NewMethod(
      reinterpret_cast<PyTypeObject*>(graph_class.ptr()), &definition));
}

} // namespace

PYBIND11_MODULE(_C, module) {
  torch::cuda::liveness::initBindings(module.ptr());
  module.def("make_screen", makeScreen);
  module.def("make_replay_method", makeReplayMethod);
}
