#include <ATen/cuda/liveness/strict/Strict.h>
#include <c10/util/hash.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/strict/CallLog.h>
#include <torch/csrc/utils/pythoncapi_compat.h>

// The guards on modules and optimizers, which torch.cuda.graph_liveness.strict
// writes. A replay compares their values here, and runs them only for a change.
namespace torch::cuda::liveness {
namespace {

constexpr std::string_view kRebound = "rebound-parameter";
constexpr const char* kAllGuards = "changes to modules and optimizers";

// A kind, a cause and a hint.
using Texts = std::array<std::string, 3>;
struct GuardDiagnoses : std::map<Texts, Diagnosis> {};

const Diagnosis& diagnosisOf(const Texts& texts) {
  const Locked<GuardDiagnoses> all;
  auto& [kept, diagnosis] = *all->try_emplace(texts).first;
  return diagnosis.kind.empty() ? diagnosis = {kept[0], kept[1], "", kept[2]}
                                : diagnosis;
}

// It runs no Python while it is made, since the checker's mutex is then held.
class GuardCheck final : public Check {
 public:
  explicit GuardCheck(const CapturedGraph& graph) : checker_(graph.checker) {
    for (const auto& observer : graph.handler.observers) {
      graph_ = graph_ ? graph_ : std::dynamic_pointer_cast<CallLog>(observer);
    }
    if (graph_) {
      TORCH_CHECK(!graph_->has_lost_events, "calls were missed");
      for (const Input& input : graph.inputs.watched.inputs()) {
        for (size_t i = 0; input.alive && i < input.uses.size(); ++i) {
          graph_->used.push_back(input.uses[i].address);
        }
      }
      std::sort(graph_->used.begin(), graph_->used.end());
    }
  }

  bool isNeeded() const override {
    return graph_ != nullptr;
  }

  bool runsPython() const override {
    return true;
  }

  void collect(Question /*question*/, std::vector<Finding>& findings) override {
    const Gil gil;
    graph_->close(); // Ctrl-C may have kept Python from doing so.
    std::exception_ptr interrupt;
    const auto ask = [&] {
      TORCH_CHECK(graph_->guards, "the capture's end was cut short");
      try {
        if (const py::list changes = findChanges(); !changes.empty()) {
          append(changes, findings);
        }
      } catch (const py::error_already_set& error) {
        if (error.matches(PyExc_Exception)) {
          throw;
        }
        interrupt = std::current_exception();
      }
    };
    // An error that a signal handler raised does not come a second time.
    if (!checker_.coverage().attempt(kAllGuards, ask)) {
      checker_.coverage().attempt(kAllGuards, ask);
    }
    if (interrupt) {
      std::rethrow_exception(interrupt);
    }
  }

 private:
  // See Guards.failures().
  using Failure = std::tuple<Texts, size_t, std::string, std::string, Address>;

  // The position of each guard whose value differs, with that value.
  py::list findChanges() const {
    py::list changes;
    for (size_t i = 0; i < graph_->snapshot.size(); ++i) {
      const auto& [reference, path, then] = graph_->snapshot[i];
      if (PyObject* found = nullptr;
          PyWeakref_GetRef(reference.ptr(), &found)) {
        const auto owner = py::reinterpret_steal<py::object>(found);
        if (const py::object now = lookUp(owner, path); !isStill(now, then)) {
          changes.append(py::make_tuple(i, freeze(now)));
        }
      }
    }
    return changes;
  }

  void append(const py::list& changes, std::vector<Finding>& findings) {
    const auto asked = py::make_tuple(changes, CallLog::generation.load());
    const py::tuple last = graph_->guards.attr("last");
    const py::object failures = asked.equal(last[0])
        ? last[1]
        : callMethod(graph_->guards, "failures", asked);
    std::set<uint64_t> rebound;
    for (const auto& [texts, owner, name, problem, address] :
         failures.cast<std::vector<Failure>>()) {
      const auto input = checker_.inputs().watched.liveInputAt(address);
      const Diagnosis& what = diagnosisOf(texts);
      // Once the old tensor is freed, dead-input says more.
      if (what.kind == kRebound && input && rebound.insert(input->id).second) {
        findings.push_back({&what, *input, {}, {}, name, problem});
      } else if (what.kind != kRebound && (input || address == 0)) {
        Use use;
        use.trace = graph_->traceOf(owner).value_or(checker_.record().began_at);
        findings.push_back(findingAbout(
            what,
            c10::get_hash(owner, name),
            name,
            problem,
            input ? input->uses[0] : use));
      }
    }
  }

  GraphChecker& checker_;
  std::shared_ptr<CallLog> graph_;
};

// The other kinds of guard are defined in Python.
const bool kGuardCheck =
    registerCheck({kRebound, "Rebinding", kStrict, 120, makeCheck<GuardCheck>});

} // namespace
} // namespace torch::cuda::liveness
