#include <c10/cuda/liveness/Stacks.h>

#include <c10/cuda/liveness/Lock.h>
#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <unordered_map>

#ifdef __GLIBC__
#include <dlfcn.h>
#include <execinfo.h>
#endif

namespace c10::cuda::liveness {
namespace {

constexpr size_t kMaxNativeFrames = 40;

StackSources stack_sources;

struct Symbols : std::unordered_map<const void*, Frame> {};

// PyTorch's unwinder warns of a frame that it cannot pass.
struct DropWarnings final : WarningHandler {
  void process(const Warning& /*warning*/) override {}

  WarningUtils::WarningHandlerGuard guard{this};
};

std::shared_ptr<const std::vector<void*>> unwind() {
  std::vector<void*> frames;
  if (stack_sources.native != nullptr) {
    const DropWarnings quiet;
    frames = stack_sources.native();
  }
#ifdef __GLIBC__
  // PyTorch's unwinder knows only x86-64.
  if (frames.empty()) {
    frames.resize(kMaxNativeFrames);
    frames.resize(backtrace(frames.data(), kMaxNativeFrames));
  }
#endif
  frames.resize(std::min(frames.size(), kMaxNativeFrames));
  return std::make_shared<std::vector<void*>>(std::move(frames));
}

Trace capture(decltype(StackSources::python) python, bool with_cpp) try {
  // A forked child may have inherited the unwinder's lock.
  return {
      python != nullptr ? python() : nullptr,
      with_cpp && !inForkedChild() ? unwind() : nullptr};
} catch (const std::exception&) {
  return {};
}

Frame symbolize(const void* return_address) {
  if (const Locked<Symbols> known; known->count(return_address) != 0) {
    return known->at(return_address);
  }
  Frame frame;
#ifdef __GLIBC__
  Dl_info info{};
  // A return address can be the first byte of the next function.
  if (dladdr(static_cast<const char*>(return_address) - 1, &info) != 0) {
    frame.file = info.dli_fname != nullptr ? info.dli_fname : "";
    frame.function = info.dli_sname != nullptr ? demangle(info.dli_sname) : "";
  }
#endif
  Locked<Symbols>()->emplace(return_address, frame);
  return frame;
}

} // namespace

void setStackSources(StackSources sources) {
  stack_sources = sources;
}

Trace captureTrace(bool with_cpp) noexcept {
  return capture(stack_sources.python, with_cpp);
}

Trace captureTraceOfFree() noexcept {
  return capture(stack_sources.python_without_gil, /*with_cpp=*/true);
}

std::vector<Frame> pythonFrames(const Trace& trace) {
  return trace.python ? trace.python->frames() : std::vector<Frame>();
}

std::vector<Frame> nativeFrames(const Trace& trace) {
  std::vector<Frame> frames;
  for (size_t i = 0; trace.native && i < trace.native->size(); ++i) {
    frames.push_back(symbolize((*trace.native)[i]));
  }
  return frames;
}

} // namespace c10::cuda::liveness
