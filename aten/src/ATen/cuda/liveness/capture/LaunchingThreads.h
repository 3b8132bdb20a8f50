#pragma once

#include <ATen/cuda/liveness/Spellings.h>
#include <c10/util/thread_name.h>

#include <algorithm>
#include <thread>
#include <vector>

namespace c10::cuda::liveness {

// The threads that have run ops in one capture. CUDA's graph objects are not
// thread safe, so a graph must not be read while another thread can add to it.
// Not thread safe.
class LaunchingThreads {
 public:
  // The thread that began the capture.
  bool isFirst() const {
    return std::this_thread::get_id() == first_;
  }

  bool mayIncludeThisOne() const {
    return isFirst() || isListed() || isAutograds();
  }

  void addThisOne() {
    if (!isFirst() && !isListed()) {
      may_overlap_ = !others_.empty() || !isAutograds();
      others_.push_back(std::this_thread::get_id());
    }
  }

  // Whether two of them may launch at the same moment.
  bool mayOverlap() const {
    return may_overlap_;
  }

 private:
  bool isListed() const {
    const auto id = std::this_thread::get_id();
    return std::find(others_.begin(), others_.end(), id) != others_.end();
  }

  static bool isAutograds() {
    return getThreadName().rfind(spelling::kAutogradThread, 0) == 0;
  }

  const std::thread::id first_ = std::this_thread::get_id();
  std::vector<std::thread::id> others_;
  bool may_overlap_ = false;
};

} // namespace c10::cuda::liveness
