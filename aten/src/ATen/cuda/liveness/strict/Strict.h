#pragma once

#include <ATen/cuda/liveness/Check.h>

// What the checks of strict mode share.
namespace c10::cuda::liveness {

constexpr std::string_view kStrict = "strict";

// In bytes, as if its tensor were contiguous. 1 where no tensor is known.
size_t sizeOf(const Use& use);

// The blocks that any private pool gave out during the capture.
TORCH_CUDA_CPP_API std::vector<BlockPtr> poolBirths(const CapturedGraph& graph);
bool isBornHere(const Record& record, const BlockPtr& block);
// What lay at the tensor's address at that time. May be null.
BlockPtr blockOf(const CapturedGraph& graph, const Operand& tensor, Tick time);
// The node writes the memory and does not read it.
bool isWritten(const Record& record, const Access& access);
// The innermost one that the op runs in. May be null.
const Op* autogradNodeOf(const Record& record, Index op);

// One node's sure use of a block of a private pool.
struct NodeUse {
  Index node = kNone;
  BlockPtr block;
  Use use;
};
// In the order of the nodes.
std::vector<NodeUse> usesOfTemporaries(const CapturedGraph& graph);

// A tensor of an op that ran beside the capture, on a stream that was not
// capturing.
struct Touch {
  Use use;
  BlockPtr block;
  // It was born during the capture, and in no graph's pool.
  bool is_new = false;
  bool is_written = false;
};
using Step = std::vector<Touch>;
std::vector<Step> uncapturedSteps(const CapturedGraph& graph);

// A list of blocks that are no inputs, and so have no Access.
class OwnWatchList final : UseSource {
 public:
  void add(const BlockPtr& block, Use use) {
    uses_.push_back(std::move(use));
    list.add(block, uses_.size() - 1);
  }

  WatchList list{AllocationTable::global(), *this};

 private:
  Use use(uint32_t index) const override {
    return uses_[index];
  }
  WeakStorage owner(uint32_t /*index*/) const override {
    return std::nullopt;
  }

  std::vector<Use> uses_;
};

// Null after a failure, which is noted as a gap.
CUcontext contextOf(CUstream stream);

// Lets any thread make calls of its own, while other threads capture.
class SideCallGuard {
 public:
  explicit SideCallGuard(CUcontext context);
  C10_DISABLE_COPY_AND_ASSIGN(SideCallGuard);
  ~SideCallGuard();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_ = false;
};

} // namespace c10::cuda::liveness
