#include <ATen/cuda/liveness/checks/Check.h>
#include <c10/cuda/liveness/Names.h>
#include <c10/util/hash.h>
#include <torch/csrc/cuda/liveness/Converter.h>
#include <torch/csrc/cuda/liveness/DictChanges.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/ValueWatcher.h>

#include <atomic>

namespace c10::cuda::liveness {
namespace {

namespace python = torch::cuda::liveness;

using TracesByOwner = ska::flat_hash_map<uintptr_t, Trace>;

// Counts the graphs with guards that have gone.
std::atomic<uint64_t> released_graphs{0};

struct GuardDiagnoses : std::map<std::string, Diagnosis> {};

const Diagnosis& diagnosisOf(py::handle described) {
  const auto text = [&](const char* field) {
    return internName(described.attr(field).cast<std::string>());
  };
  const Diagnosis diagnosis{text("kind"), text("cause"), "", text("hint")};
  const std::string key = c10::str(diagnosis.kind, '/', diagnosis.cause);
  return Locked<GuardDiagnoses>()->emplace(key, diagnosis).first->second;
}

// The lines of Python that were running when the capture added a node.
py::set launchingLines(ArrayRef<Trace> launches) {
  ska::flat_hash_set<const void*> frames;
  for (const Trace& trace : launches) {
    frames.insert(trace.python->begin(), trace.python->end());
  }
  py::set lines;
  for (const void* each : frames) {
    const auto& frame = *static_cast<const Frame*>(each);
    lines.add(py::make_tuple(py::bytes(frame.file), frame.line));
  }
  return lines;
}

py::tuple framesOf(const Trace& trace) {
  return python::Converter().convert(pythonFrames(trace));
}

// The guards on modules and optimizers, which torch.cuda.graph_liveness._guards
// writes. It asks them only once a value that they read has changed.
class GuardCheck final : public Check {
 public:
  explicit GuardCheck(const CapturedGraph& graph) : inputs_(graph.watched) {
    auto* handler = dynamic_cast<python::PythonHandler*>(&graph.handler);
    if (handler == nullptr || !python::kHasGil) {
      return;
    }
    const py::gil_scoped_acquire gil;
    python::CallLog& calls = handler->calls();
    if (calls.traces.empty()) {
      return;
    }
    const py::dict modules = handler->modulesOf(graph.inputs);
    traces_ = std::make_shared<TracesByOwner>();
    traces_->swap(calls.traces);
    auto objects = std::make_unique<Objects>();
    objects->guards = python::callMethod(
        handler->reporter(),
        "make_guards",
        py::make_tuple(
            std::exchange(calls.modules, {}),
            modules,
            std::exchange(calls.training_flags, {}),
            std::exchange(calls.optimizers, {}),
            graph.usedAddresses(),
            survivors(graph),
            linesLater(graph.record),
            py::cpp_function(
                [at = graph.record.began_at] { return framesOf(at); }),
            py::cpp_function([traces = traces_](uintptr_t owner) {
              return framesOf((*traces)[owner]);
            })));
    const py::str owner("owner");
    const py::str path("path");
    for (const py::handle guard : objects->guards.attr("all")) {
      objects->watcher.add(guard.attr(owner), guard.attr(path));
    }
    failing_ = objects->guards.attr("failed_at_once").cast<std::set<size_t>>();
    if (py::len(objects->guards.attr("all")) != 0) {
      objects_ = std::move(objects);
    }
  }

  ~GuardCheck() override {
    if (objects_) {
      python::destroyWithGil(std::move(objects_));
      ++released_graphs;
    }
  }

  bool isNeeded() const override {
    return objects_ != nullptr;
  }

  void collect(Question question, std::vector<Finding>& findings) override {
    const python::Gil gil;
    for (const size_t position : objects_->watcher.changed()) {
      failing_.insert(position);
    }
    if (!question.for_replay) {
      failing_.merge(let_pass_);
    }
    if (const uint64_t released = released_graphs;
        std::exchange(released_seen_, released) != released) {
      failing_.merge(excused_);
    }
    if (failing_.empty()) {
      return;
    }
    const py::object failures = python::callMethod(
        objects_->guards, "failures", py::make_tuple(failing_));
    failing_.clear();
    for (const auto& [position, failure] : py::dict(failures)) {
      (py::len(failure) == 0 ? excused_ : failing_)
          .insert(position.cast<size_t>());
      for (const py::handle each : failure) {
        append(each, findings);
      }
    }
  }

 private:
  static std::set<Address> survivors(const CapturedGraph& graph) {
    std::set<Address> alive;
    for (const BlockPtr& block : graph.pool_births) {
      if (block->died == 0) {
        alive.insert(block->address);
      }
    }
    return alive;
  }

  // Only a changed training flag needs them.
  static py::cpp_function linesLater(const CaptureRecord& record) {
    std::vector<Trace> launches;
    ska::flat_hash_set<const Stack*> seen;
    for (const Step& step : record.steps) {
      const Trace& trace = step.trace;
      if (trace.python != nullptr && seen.insert(trace.python).second) {
        launches.push_back(trace);
      }
    }
    return {
        [launches = std::move(launches)] { return launchingLines(launches); }};
  }

  void append(py::handle failure, std::vector<Finding>& findings) {
    const auto owner = failure.attr("owner").cast<uintptr_t>();
    Use use;
    use.trace = (*traces_)[owner];
    if (const auto address = failure.attr("address").cast<Address>()) {
      auto input = inputs_.liveInputAt(address);
      // Once the old tensor is freed, dead-input says more.
      if (!input) {
        return;
      }
      use = input->uses.front();
    }
    auto name = failure.attr("name").cast<std::string>();
    const Diagnosis& diagnosis = diagnosisOf(failure.attr("diagnosis"));
    const uint64_t id = get_hash(owner, name);
    findings.push_back(findingAbout(
        diagnosis,
        id,
        std::move(name),
        failure.attr("problem").cast<std::string>(),
        std::move(use)));
  }

  struct Objects {
    py::object guards;
    python::ValueWatcher watcher;
  };
  std::unique_ptr<Objects> objects_;
  WatchList& inputs_;
  std::shared_ptr<TracesByOwner> traces_;
  // The guards to ask, by position.
  std::set<size_t> failing_;
  // Replays skip these until their values change again.
  std::set<size_t> let_pass_;
  // Another graph excuses these, so they are asked again when any graph goes.
  std::set<size_t> excused_;
  uint64_t released_seen_ = 0;
};

} // namespace

// Its kinds are defined in Python.
extern const CheckType kGuardCheck{/*kind=*/"",
                                   "Change",
                                   /*strict_only=*/true,
                                   makeCheck<GuardCheck>};

} // namespace c10::cuda::liveness
