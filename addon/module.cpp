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

// At exit, Python ends a daemon thread by unwinding it without the GIL. So the
// next three count references by hand, where a destructor would crash.
PyObject* replayStrict(
    PyObject* graph,
    PyObject* tracker,
    const Screen& screen) {
  try {
    if (auto findings = screenLaunch(*screen.tracker, *screen.slots)) {
      PyObject* found = py::cast(std::move(*findings)).release().ptr();
      PyObject* none = PyObject_CallMethod(tracker, "look_into", "(N)", found);
      if (none == nullptr) {
        return nullptr;
      }
      Py_DECREF(none);
    }
    PyObject* result = PyObject_CallOneArg(replay.stock, graph);
    if (result != nullptr) {
      const py::gil_scoped_release no_gil;
      screen.tracker->launched();
    }
    return result;
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

PyObject* replayChecked(PyObject* graph, PyObject* tracker) {
  PyObject* capsule = PyObject_GetAttr(tracker, replay.screen_attribute);
  if (capsule == nullptr) {
    return nullptr;
  }
  PyObject* result = nullptr;
  if (capsule == Py_None) {
    result = PyObject_CallOneArg(replay.wrapper, graph);
  } else if (void* screen = PyCapsule_GetPointer(capsule, nullptr)) {
    result = replayStrict(graph, tracker, *static_cast<Screen*>(screen));
  }
  Py_DECREF(capsule);
  return result;
}

PyObject* replayMethod(PyObject* graph, PyObject* /*unused*/) {
  if (*replay.alerts == 0) {
    return PyObject_CallOneArg(replay.stock, graph);
  }
  // Held to the end, since another thread may reset the graph.
  PyObject* tracker = PyObject_GetAttr(graph, replay.tracker_attribute);
  if (tracker == nullptr) {
    return nullptr;
  }
  PyObject* result = tracker == Py_None
      ? PyObject_CallOneArg(replay.stock, graph)
      : replayChecked(graph, tracker);
  Py_DECREF(tracker);
  return result;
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
