#pragma once

#include <ATen/record_function.h>

#include <cstdint>
#include <string>

namespace c10::cuda::liveness {

enum class OpRole : uint8_t {
  MayLaunch,
  // A view, or an op that leaves all launches to the ops that it calls.
  NeverLaunches,
  // The same, but strict mode needs its training flag or its gradient.
  MattersIfStrict,
  OnlyAllocates,
  // It leaves even that to the op that it calls.
  CallsAllocation,
};

struct AtenOp {
  std::string name;
  // Three in four ops of a model launch nothing, and are not worth a driver
  // call. Should one of them launch after all, its node is still found, as
  // launched outside any op.
  OpRole role = OpRole::MayLaunch;
};

// Null if it is not ATen's, or memory has run out. The result lives for
// good.
const AtenOp* findAtenOp(const at::RecordFunction& function) noexcept;

} // namespace c10::cuda::liveness
