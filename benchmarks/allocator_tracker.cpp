// The floor under any checker that the caching allocator's trace feeds.
#include <c10/cuda/CUDACachingAllocator.h>

static int events_seen = 0;

// It cannot be taken off again.
extern "C" C10_EXPORT void attach_empty_tracker() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(
      [](const auto& /*entry*/) { events_seen = 1; });
}

extern "C" C10_EXPORT int tracker_saw_events() {
  return events_seen;
}
