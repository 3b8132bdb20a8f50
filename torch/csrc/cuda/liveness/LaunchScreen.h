#pragma once

#include <ATen/cuda/liveness/Tracker.h>
#include <c10/cuda/liveness/BlindSpots.h>
#include <torch/csrc/cuda/liveness/SlotWatcher.h>

namespace torch::cuda::liveness {

// All that a sound strict replay needs, in one call, as it finds the caches
// cold. Returns nothing if it has cleared the launch. Needs the GIL.
inline std::optional<std::vector<c10::cuda::liveness::Finding>> screenLaunch(
    at::cuda::liveness::Tracker& tracker,
    SlotWatcher& slots) {
  auto findings = [&] {
    const py::gil_scoped_release no_gil;
    return tracker.newFindings();
  }();
  if (!findings.empty() || !slots.moved().empty() ||
      c10::cuda::liveness::hasUnreportedBlindSpots()) {
    return findings;
  }
  tracker.clearForLaunch();
  return std::nullopt;
}

} // namespace torch::cuda::liveness
