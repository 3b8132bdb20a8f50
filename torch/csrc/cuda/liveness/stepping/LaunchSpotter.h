#pragma once

#include <ATen/cuda/liveness/stepping/Stepper.h>
#include <torch/csrc/utils/pybind.h>

namespace torch::cuda::liveness {

// A profile function for the capturing thread, and for autograd's. It notices a
// launch outside any op while its line is still running, and finds its tensors
// in the frames.
class C10_HIDDEN LaunchSpotter final
    : public c10::cuda::liveness::TensorSpotter {
 public:
  using Tensors = decltype(c10::cuda::liveness::Sights::tensors);

  void onOpen(
      const std::shared_ptr<c10::cuda::liveness::Capture>& capture) override;
  void onOp(
      const c10::cuda::liveness::OpStart& start,
      c10::cuda::liveness::Capture& capture) override;
  Tensors takeTensors() override;
  // Makes this object of Python's the thread's profile function, which takes
  // itself away once the capture is over.
  static void install(py::handle self);

 private:
  // False once the capture is over.
  bool onEvent(py::handle frame);

  std::mutex mutex_;
  bool has_opened_ = false;
  std::weak_ptr<c10::cuda::liveness::Capture> capture_;
  Tensors tensors_;
};

} // namespace torch::cuda::liveness
