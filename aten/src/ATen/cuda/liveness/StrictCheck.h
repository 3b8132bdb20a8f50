#pragma once

#include <ATen/cuda/liveness/Op.h>
#include <ATen/cuda/liveness/Strays.h>

namespace at::cuda::liveness {

struct ObservedUse {
  const Reference& reference;
  const Ledger::Location& location;
  bool born_in_capture;
  const Op& op;
  Site& site;
};

struct CapturedGraph {
  const std::vector<Input>& inputs;
  const std::vector<BlockPtr>& pool_births;
  const Unowned& unowned;
  LiveTensors& tensors;
  PoolId pool;
  CUcontext context;
};

// One of the extra checks of strict mode, for one graph. No two of its methods
// run at once.
class StrictCheck {
 public:
  StrictCheck() = default;
  StrictCheck(const StrictCheck&) = delete;
  StrictCheck(StrictCheck&&) = delete;
  StrictCheck& operator=(const StrictCheck&) = delete;
  StrictCheck& operator=(StrictCheck&&) = delete;
  virtual ~StrictCheck() = default;

  virtual void onOp(const Op& /*op*/) {}
  virtual void onUse(const ObservedUse& /*use*/) {}
  // False if it has nothing to watch in this graph, so that it can be dropped.
  virtual bool onCaptured(const CapturedGraph& graph) = 0;
  virtual void onPoolHeld(PoolId /*pool*/) {}
  // Runs before every launch on `stream`, so it must not wait for the device.
  virtual void collect(CUstream stream, std::vector<Finding>& findings) = 0;
  virtual void onLaunched(CUstream /*stream*/) {}
};

using StrictChecks = std::vector<std::shared_ptr<StrictCheck>>;

std::shared_ptr<StrictCheck> makeDroppedGradientCheck();
std::shared_ptr<StrictCheck> makeForeignMemoryCheck();
std::shared_ptr<StrictCheck> makeInFlightFreeCheck();
std::shared_ptr<StrictCheck> makePageableMemoryCheck();
std::shared_ptr<StrictCheck> makePointerTableCheck();
std::shared_ptr<StrictCheck> makePoolOverwriteCheck();

} // namespace at::cuda::liveness
