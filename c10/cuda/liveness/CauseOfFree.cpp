#include <c10/cuda/liveness/CauseOfFree.h>

#include <c10/cuda/liveness/Spellings.h>

#include <algorithm>
#include <array>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kDeleted{
    kDeadInput,
    "deleted",
    "was freed",
    "Keep a reference to the tensor for as long as the graph is replayed, and "
    "update it in place with copy_(). Otherwise, capture the graph again."};
constexpr Diagnosis kResized{
    kDeadInput,
    "resized",
    "was freed by a resize",
    "Resizing a storage moves its memory. Give it its largest size before the "
    "capture, or capture the graph again after the resize."};
constexpr Diagnosis kMoved{
    kDeadInput,
    "resized",
    "was freed when its storage moved, as by a resize or share_memory_()",
    "Do that before the capture, or capture the graph again after it."};
constexpr Diagnosis kSwapped{
    kDeadInput,
    "storage-swapped",
    "was freed when its tensor took another storage",
    "Assigning to .data, set_() and Module.to() replace a tensor's memory. "
    "Write the new values into the old tensor with copy_()."};
constexpr Diagnosis kWorkspaceCleared{
    kDeadInput,
    "workspace-cleared",
    "was a cuBLAS workspace, and was cleared",
    "Clear the cuBLAS workspaces just before and after each capture, so that "
    "the graph gets one in its own pool. Newer releases clear them whenever a "
    "graph is deleted."};
constexpr Diagnosis kPoolReleased{
    kDeadInput,
    "pool-released",
    "went back to a memory pool that this graph does not hold",
    "Keep the tensor, and the graph or MemPool that it came from. Only for an "
    "output that another graph writes before each replay, it is enough to "
    "capture this graph with pool= set to that pool."};
constexpr Diagnosis kImportReleased{
    kDeadInput,
    "import-released",
    "was handed back to the library that it came from",
    "Keep the tensor that wraps this memory for as long as the graph is "
    "replayed. Its owner may reuse the memory once that tensor is gone."};
constexpr Diagnosis kAutocastCacheCleared{
    kDeadInput,
    "autocast-cache-cleared",
    "was autocast's cached copy of a weight, and was freed when autocast ended",
    "Pass cache_enabled=False to the autocast that is active during the "
    "warm-up and the capture, so that the graph casts the weight itself."};

// The allocator does not say why a block is freed, but the C++ stack does. All
// these names but the first choose only a hint.
const Diagnosis& diagnoseStack(const Trace& trace) {
  const std::array<std::pair<std::string_view, const Diagnosis*>, 4> causes{{
      {spelling::kResize, &kResized},
      {"clearCublasWorkspaces", &kWorkspaceCleared},
      {"autocast::clear_cache", &kAutocastCacheCleared},
      {"copy_tensor_metadata|set_storage|checkSetStorage|at::_ops::set_",
       &kSwapped},
  }};
  for (const Frame& frame : nativeFrames(trace)) {
    for (const auto& [names, diagnosis] : causes) {
      if (spelling::mentions(frame.function, names)) {
        return *diagnosis;
      }
    }
  }
  return kDeleted;
}

} // namespace

bool isInResize(const Trace& trace) {
  return &diagnoseStack(trace) == &kResized;
}

const Diagnosis& diagnoseFree(const Finding& finding, bool owner_lives) {
  const Input& input = finding.input;
  if (std::any_of(input.uses.begin(), input.uses.end(), [](const Use& use) {
        return use.evidence == Evidence::Workspace;
      })) {
    return kWorkspaceCleared;
  }
  const Diagnosis& from_stack = diagnoseStack(finding.event);
  if (&from_stack != &kDeleted) {
    return from_stack;
  }
  if (owner_lives) {
    return kMoved;
  }
  if (input.pool != kDefaultPool) {
    return kPoolReleased;
  }
  return input.memory == MemoryKind::Imported ? kImportReleased : kDeleted;
}

} // namespace c10::cuda::liveness
