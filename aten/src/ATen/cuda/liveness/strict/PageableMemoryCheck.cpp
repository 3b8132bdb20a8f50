#include <ATen/cuda/liveness/strict/Strict.h>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#include <cerrno>
#endif

namespace c10::cuda::liveness {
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

// It costs a replay one system call for each operand that no tensor owns.
class PageableMemoryCheck final : public Check {
 public:
  explicit PageableMemoryCheck(const CapturedGraph& graph)
      : needed_(!graph.unowned.pageable.empty()),
        owned_(AllocationTable::global(), graph.inputs) {
    for (const Index access : std::exchange(graph.unowned.pageable, {})) {
      if (!watchOwner(
              access, graph.tensors, graph.record, graph.inputs, owned_)) {
        const Use& use = unowned_.emplace_back(graph.inputs.use(access));
        noteGap(
            "pageable-memory",
            "the free of pageable memory that no tensor owns, until that "
            "memory is unmapped",
            use.trace);
      }
    }
  }

  bool isNeeded() const override {
    return needed_;
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    owned_.appendDead(findings, question.for_replay, &kPageableFreed);
    for (const Use& use : unowned_) {
      if (isUnmapped(use.address)) {
        Input input;
        input.id = input.address = use.address;
        input.device = DeviceType::CPU;
        input.memory = MemoryKind::Pageable;
        input.alive = false;
        input.uses = {use};
        findings.push_back({&kPageableFreed, std::move(input), {}, {}});
      }
    }
  }

  void setDismissed(const std::set<uint64_t>& ids) override {
    owned_.setDismissed(ids);
  }

 private:
  const bool needed_;
  WatchList owned_;
  std::vector<Use> unowned_;
};

const bool kPageableMemoryCheck = registerCheck(
    {kPageableFreed.kind,
     "Deletion",
     kStrict,
     20,
     makeCheck<PageableMemoryCheck>});

} // namespace

} // namespace c10::cuda::liveness
