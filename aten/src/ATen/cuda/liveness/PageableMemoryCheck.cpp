#include <ATen/cuda/liveness/StrictCheck.h>

#include <c10/cuda/liveness/BlindSpots.h>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#include <cerrno>
#endif

namespace at::cuda::liveness {
namespace {

constexpr Diagnosis kPageableFreed{
    "pageable-memory-freed",
    "deleted",
    "is ordinary host memory that a captured copy uses, and was freed",
    "A captured copy goes to the host address at every replay. Keep that "
    "memory alive; a pinned tensor is the usual choice."};

bool isUnmapped([[maybe_unused]] Address address) {
#ifdef __linux__
  static const auto page_size = static_cast<Address>(sysconf(_SC_PAGESIZE));
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* page = reinterpret_cast<void*>(address - address % page_size);
  return msync(page, 1, MS_ASYNC) != 0 && errno == ENOMEM;
#else
  return false;
#endif
}

class PageableMemoryCheck final : public StrictCheck {
 public:
  bool onCaptured(const CapturedGraph& graph) override {
    for (const Use& use : graph.unowned.pageable) {
      if (!watchOwner(use, graph.tensors, owned_)) {
        unowned_.push_back(use);
        noteBlindSpot(
            "the free of pageable memory that no tensor owns, until that "
            "memory is unmapped");
      }
    }
    return !graph.unowned.pageable.empty();
  }

  void collect(CUstream /*stream*/, std::vector<Finding>& findings) override {
    for (Finding& finding : owned_.deadInputs()) {
      finding.diagnosis = &kPageableFreed;
      findings.push_back(std::move(finding));
    }
    for (const Use& use : unowned_) {
      if (isUnmapped(use.address)) {
        Input input;
        input.id = input.address = use.address;
        input.device = c10::DeviceType::CPU;
        input.memory = MemoryKind::Pageable;
        input.alive = false;
        input.uses = {use};
        findings.push_back({&kPageableFreed, std::move(input), {}, {}});
      }
    }
  }

 private:
  WatchList owned_{Ledger::global()};
  std::vector<Use> unowned_;
};

} // namespace

std::shared_ptr<StrictCheck> makePageableMemoryCheck() {
  return std::make_shared<PageableMemoryCheck>();
}

} // namespace at::cuda::liveness
