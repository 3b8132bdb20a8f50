#include <c10/cuda/liveness/Coverage.h>

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

namespace c10::cuda::liveness {

constexpr std::string_view kCheckerError = "checker-error";
static thread_local Coverage* attempting = nullptr;

bool Coverage::attempt(
    const char* subject,
    function_ref<void()> work) noexcept {
  const auto leave = make_scope_exit(
      [outer = std::exchange(attempting, this)] { attempting = outer; });
  try {
    try {
      work();
      return true;
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const Error& error) {
      note({kCheckerError, str(subject, ": ", error.what_without_backtrace())});
    } catch (const std::exception& error) {
      note({kCheckerError, str(subject, ": ", error.what())});
    }
  } catch (const std::bad_alloc&) {
    ranOutOfMemory();
  }
  return false;
}

void Coverage::note(CoverageGap gap) {
  if (gap.cause == kCheckerError || gap.cause == kDriverError) {
    has_errors_ = true;
  }
  std::string key = gap.what;
  for (const Frame& frame : pythonFrames(gap.trace)) {
    key += '\n' + frame.file + ':' + std::to_string(frame.line);
  }
  const std::lock_guard lock(mutex_);
  if (known_.count(key) == 0) {
    gaps_.push_back(std::move(gap));
    known_.insert(std::move(key));
  }
}

std::vector<CoverageGap> Coverage::gaps() {
  if (is_out_of_memory_) {
    note({kCheckerError, "some of its work, since host memory ran out"});
  }
  const std::lock_guard lock(mutex_);
  return gaps_;
}

std::vector<CoverageGap> Coverage::takeNewGaps() {
  if (is_out_of_memory_) {
    gaps();
  }
  const std::lock_guard lock(mutex_);
  std::vector<CoverageGap> fresh(
      gaps_.begin() + static_cast<ptrdiff_t>(taken_), gaps_.end());
  taken_ = gaps_.size();
  return fresh;
}

void noteGap(std::string_view cause, std::string what, Trace place) {
  if (attempting != nullptr) {
    attempting->note({cause, std::move(what), std::move(place)});
  }
}

} // namespace c10::cuda::liveness
