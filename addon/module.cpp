// What a stock at::cuda::CUDAGraph lacks. With _stock_graph.py, this is the
// twin of the cudagraph-hooks patch.
#include <ATen/cuda/CUDAGraph.h>
#include <torch/csrc/cuda/GraphLiveness.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>

namespace {

using at::cuda::CUDAGraph;
using c10::cuda::liveness::GraphChecker;

// A derived class may name the protected members that the patch can just read.
struct Members : CUDAGraph {
  static void captureBegan(GraphChecker& checker, const CUDAGraph& graph) {
    checker.captureBegan(
        graph.*&Members::mempool_id_, graph.*&Members::capture_id_);
  }

  static CUgraphExec& executableOf(CUDAGraph& graph) {
    return graph.*&Members::graph_exec_;
  }

  static bool hasGraph(const CUDAGraph& graph) {
    return graph.*&Members::has_graph_ || graph.*&Members::has_graph_exec_;
  }
};

// Older releases hold only the one pool.
template <typename Graph>
auto poolsOf(Graph& graph, int /*preferred*/) -> decltype(graph.pools()) {
  return graph.pools();
}
[[maybe_unused]] std::vector<c10::cuda::liveness::PoolId> poolsOf(
    CUDAGraph& /*graph*/,
    long /*fallback*/) {
  return {};
}

// A launch leaves the caches cold, and then even a short Python wrapper costs
// microseconds. So CUDAGraph.replay becomes a C method.
PyObject* stock_replay = nullptr;
PyObject* checker_attribute = nullptr;

// Several times faster than a cast. The attribute holds nothing else.
GraphChecker& unwrap(PyObject* checker) {
  return *reinterpret_cast<py::detail::instance*>(checker)
              ->get_value_and_holder()
              .value_ptr<GraphChecker>();
}

PyObject* launch(PyObject* graph, GraphChecker& checker, PyObject* stock) {
  if (!checker.hasRunner()) {
    return PyObject_CallOneArg(stock, graph);
  }
  {
    auto& captured = py::cast<CUDAGraph&>(graph);
    const py::gil_scoped_release no_gil;
    checker.replay(captured, Members::executableOf(captured), [&] {
      const py::gil_scoped_acquire gil;
      torch::cuda::liveness::callMethod(
          stock, "__call__", py::make_tuple(py::handle(graph)));
    });
  }
  Py_RETURN_NONE;
}

PyObject* replayWithChecks(
    PyObject* graph,
    GraphChecker& checker,
    PyObject* stock) {
  try {
    {
      const py::gil_scoped_release no_gil;
      checker.beforeReplay();
    }
    PyObject* result = launch(graph, checker, stock);
    if (result != nullptr) {
      const py::gil_scoped_release no_gil;
      checker.afterReplay();
    }
    return result;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

// At exit, Python ends a daemon thread by unwinding it without the GIL. So this
// counts its reference by hand, where a destructor would crash.
PyObject* replay(PyObject* graph, PyObject* /*unused*/) {
  // Held to the end, since another thread may reset the graph.
  PyObject* checker = PyObject_GetAttr(graph, checker_attribute);
  if (checker == nullptr) {
    PyErr_Clear();
    return PyObject_CallOneArg(stock_replay, graph);
  }
  PyObject* result = checker != Py_None && unwrap(checker).needsAttention()
      ? replayWithChecks(graph, unwrap(checker), stock_replay)
      : PyObject_CallOneArg(stock_replay, graph);
  Py_DECREF(checker);
  return result;
}

py::object makeReplayMethod(const py::type& graph_class, py::object stock) {
  static PyMethodDef definition{
      "replay",
      replay,
      METH_NOARGS,
      "replay($self, /)\n--\n\nReplay the CUDA work captured by this graph."};
  stock_replay = stock.release().ptr();
  return py::reinterpret_steal<py::object>(PyDescr_NewMethod(
      reinterpret_cast<PyTypeObject*>(graph_class.ptr()), &definition));
}

std::shared_ptr<GraphChecker> checkerOf(py::handle graph) {
  return py::getattr(graph, checker_attribute, py::none())
      .cast<std::shared_ptr<GraphChecker>>();
}

// No Python runs in these two, so Ctrl-C cannot part a step from its hook.
void beginCapture(py::handle graph, c10::function_ref<void()> stock) {
  // An instance of the C++ class itself has no place for a checker.
  if (!py::hasattr(graph, checker_attribute)) {
    return stock();
  }
  const auto checker = [] {
    const py::gil_scoped_release no_gil;
    return GraphChecker::create(false);
  }();
  const py::object wrapped = py::cast(checker);
  const auto& captured = graph.cast<const CUDAGraph&>();
  stock();
  py::setattr(graph, checker_attribute, wrapped);
  if (checker) {
    const py::gil_scoped_release no_gil;
    Members::captureBegan(*checker, captured);
  }
}

void endCapture(py::handle graph, c10::function_ref<void()> stock) {
  const auto checker = checkerOf(graph);
  if (!checker || checker->isCaptured()) {
    return stock();
  }
  auto& captured = graph.cast<CUDAGraph&>();
  // The stock call may destroy the nodes once the graph is instantiated.
  {
    const py::gil_scoped_release no_gil;
    checker->readNodes();
  }
  // It can raise after the capture has ended, or refuse and leave it open.
  std::exception_ptr error;
  try {
    stock();
  } catch (const py::error_already_set&) {
    error = std::current_exception();
  }
  const bool has_failed = [&] {
    const py::gil_scoped_release no_gil;
    if (Members::hasGraph(captured)) {
      checker->captureEnded(nullptr, poolsOf(captured, 0));
    }
    return checker->hasFailed();
  }();
  if (has_failed) {
    py::setattr(graph, checker_attribute, py::none());
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

// Replaces a method of the C++ class.
void hook(
    const py::type& type,
    const char* name,
    void (*ours)(py::handle, c10::function_ref<void()>)) {
  const py::handle stock = py::object(type.attr(name)).release();
  type.attr(name) = py::cpp_function(
      [stock, ours](
          py::handle graph, const py::args& args, const py::kwargs& options) {
        ours(graph, [&] { stock(graph, *args, **options); });
      },
      py::name(name),
      py::is_method(type));
}

} // namespace

PYBIND11_MODULE(_C, module, py::mod_gil_not_used()) {
  torch::cuda::liveness::initCheckerBindings(module.ptr());
  checker_attribute = PyUnicode_InternFromString("_liveness_checker");
  module.def("checker_of", checkerOf);
  module.def("hook_captures", [](const py::type& type, const char* end) {
    hook(type, "capture_begin", beginCapture);
    hook(type, end, endCapture);
  });
  module.def(
      "replay", [](py::handle graph, GraphChecker& checker, py::handle stock) {
        if (!py::reinterpret_steal<py::object>(
                replayWithChecks(graph.ptr(), checker, stock.ptr()))) {
          throw py::error_already_set();
        }
      });
  module.def("make_replay_method", makeReplayMethod);
}
