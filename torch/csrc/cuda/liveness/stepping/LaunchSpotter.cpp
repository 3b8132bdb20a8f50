#include <torch/csrc/cuda/liveness/stepping/LaunchSpotter.h>

#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/names/Modules.h>

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

// A launcher's own frames hold its arguments, or those just above them do.
constexpr int kMostFrames = 4;
constexpr size_t kMostItems = 256;

void spot(py::handle value, Tick now, LaunchSpotter::Tensors& found) {
  if (dataAddress(value) == 0) {
    return;
  }
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  if (tensor.is_cuda() && !tensor.is_nested() && !tensor.is_quantized() &&
      tensor.numel() != 0) {
    found.emplace(
        std::pair(now, dataAddress(tensor)),
        View{
            dataAddress(tensor),
            tensor.device(),
            tensor.scalar_type(),
            c10::DimVector(tensor.sizes()),
            c10::DimVector(tensor.strides())});
  }
}

py::list variablesOf(py::handle frame) {
  const py::object variables = frame.attr("f_locals");
  py::list values(variables.attr("values")());
  // Before 3.13 a function's frame keeps that copy, and so its tensors.
  if (PyDict_CheckExact(variables.ptr()) && variables.ref_count() == 2 &&
      (frame.attr("f_code").attr("co_flags").cast<int>() & CO_OPTIMIZED) != 0) {
    PyDict_Clear(variables.ptr());
  }
  return values;
}

LaunchSpotter::Tensors tensorsIn(py::object frame, Tick now) {
  LaunchSpotter::Tensors found;
  for (int i = 0; i < kMostFrames && !frame.is_none() && found.empty(); ++i) {
    for (const py::handle value : variablesOf(frame)) {
      spot(value, now, found);
      if ((PyTuple_CheckExact(value.ptr()) || PyList_CheckExact(value.ptr())) &&
          py::len(value) <= kMostItems) {
        for (const py::handle item : value) {
          spot(item, now, found);
        }
      }
    }
    frame = frame.attr("f_back");
  }
  return found;
}

} // namespace

// sys.setprofile() would write each frame's copy of its variables back.
void LaunchSpotter::install(py::handle self) {
  const auto on_event =
      [](PyObject* self, PyFrameObject* frame, int, PyObject*) {
        const py::error_scope pending_error;
        try {
          if (!py::cast<LaunchSpotter&>(self).onEvent(
                  reinterpret_cast<PyObject*>(frame))) {
            PyEval_SetProfile(nullptr, nullptr);
          }
        } catch (const std::exception&) {
          // The launch is then noticed at the next op, with no tensors.
          return 0;
        }
        return 0;
      };
  PyEval_SetProfile(on_event, self.ptr());
}

void LaunchSpotter::onOpen(const std::shared_ptr<Capture>& capture) {
  const std::lock_guard lock(mutex_);
  capture_ = capture;
  has_opened_ = true;
}

void LaunchSpotter::onOp(const OpStart& start, Capture& /*capture*/) {
  if (start.op == nullptr || !start.op->is_autograd_node || !canUsePython() ||
      PyGILState_GetThisThreadState() == nullptr) {
    return;
  }
  const Gil gil;
  const py::error_scope pending_error;
  const py::object present = py::module::import("sys").attr("getprofile")();
  if (present.is_none() || py::isinstance<LaunchSpotter>(present)) {
    install(py::cast(this, py::return_value_policy::reference));
  }
}

LaunchSpotter::Tensors LaunchSpotter::takeTensors() {
  const std::lock_guard lock(mutex_);
  return std::move(tensors_);
}

bool LaunchSpotter::onEvent(py::handle frame) {
  std::unique_lock lock(mutex_);
  const auto capture = capture_.lock();
  if (!capture) {
    return !has_opened_;
  }
  lock.unlock();
  const Tick now = AllocationTable::global().now();
  if (capture->markCurrentStream()) {
    Tensors found = tensorsIn(py::reinterpret_borrow<py::object>(frame), now);
    lock.lock();
    tensors_.merge(found);
  }
  return true;
}

} // namespace torch::cuda::liveness
