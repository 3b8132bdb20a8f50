#include <ATen/cuda/liveness/checks/Check.h>
#include <c10/cuda/liveness/Names.h>
#include <c10/util/hash.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/Modules.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/strict/CallLog.h>
#include <torch/csrc/cuda/liveness/strict/Snapshot.h>
#include <torch/csrc/utils/pythoncapi_compat.h>

// The guards on modules and optimizers, which torch.cuda.graph_liveness.strict
// writes. A replay compares their values here, and runs them only for a change.
namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

constexpr Diagnosis kRebound{
    "rebound-parameter",
    "rebound",
    "holds the old value of a parameter or buffer that now lives elsewhere",
    "The graph still reads the old value. Update it in place with copy_(), "
    "load state without assign=True, or capture the graph again."};
constexpr const char* kAllGuards = "changes to modules and optimizers";

// Counts the graphs that have come or gone, since one can excuse another.
std::atomic<uint64_t> generation{0};

struct GuardDiagnoses : std::map<std::string, Diagnosis> {};

const Diagnosis& diagnosisOf(const std::array<std::string, 3>& texts) {
  const auto& [kind, cause, hint] = texts;
  const Diagnosis made{
      internName(kind), internName(cause), "", internName(hint)};
  return kind == kRebound.kind
      ? kRebound
      : Locked<GuardDiagnoses>()->emplace(kind + cause, made).first->second;
}

// One graph's log and guards. Create and destroy it with the GIL.
struct Guarded : CallLog {
  ~Guarded() override {
    ++generation;
  }

  // The first address in the tensor at which the graph uses an input, or 0.
  Address firstUse(py::handle tensor) const {
    const Address start = dataAddress(tensor);
    const auto use = std::lower_bound(used.begin(), used.end(), start);
    return start != 0 && use != used.end() &&
            *use - start < THPVariable_Unpack(tensor.ptr()).nbytes()
        ? *use
        : 0;
  }

  // See Module.search in strict/_bindings.pyi.
  std::pair<py::list, py::list> search(const py::list& roots) const {
    std::pair<py::list, py::list> found;
    ska::flat_hash_map<PyObject*, bool> matters;
    const Registries& in = Registries::get();
    const std::function<bool(py::handle)> visit = [&](py::handle module) {
      if (!isModule(module.ptr()) || !matters.emplace(module.ptr(), 0).second) {
        return matters[module.ptr()];
      }
      bool it_does = modules.contains(py::int_(idOf(module)));
      for (auto where :
           {in.parameters, in.buffers, in.attributes, in.modules}) {
        forEachItem(module, where, [&](py::handle key, py::handle value) {
          const bool is_child = where.is(in.modules);
          if (is_child ? visit(value) : mayBeUsed(value)) {
            (is_child ? found.first : found.second)
                .append(py::make_tuple(module, where, key, value));
            it_does = true;
          }
        });
      }
      return matters[module.ptr()] = it_does;
    };
    std::for_each(roots.begin(), roots.end(), visit);
    return found;
  }

  bool mayBeUsed(py::handle value) const {
    return isTensor(value.ptr()) &&
        (firstUse(value) != 0 ||
         !THPVariable_Unpack(value.ptr()).has_storage() ||
         THPVariable_Unpack(value.ptr())
             .key_set()
             .has(c10::DispatchKey::Python));
  }

  void watch(py::object all, const py::list& places) {
    for (const py::handle place : places) {
      slots.push_back(place.cast<Slot>());
    }
    guards = std::move(all);
    modules.clear();
    assigned.clear();
    steps.clear();
    ++generation;
    is_watching = true;
  }

  // The addresses at which it uses inputs, and those of its live results.
  std::vector<Address> used;
  std::set<Address> born;
  // A weak reference, a path from it, and the frozen value that was there.
  using Slot = std::tuple<py::object, py::tuple, py::object>;
  std::vector<Slot> slots;
  py::object guards;
  std::atomic<bool> is_watching{false};
};

// It runs no Python while it is made, since the checker's mutex is then held.
class GuardCheck final : public Check {
 public:
  explicit GuardCheck(const CapturedGraph& graph)
      : inputs_(graph.watched),
        coverage_(graph.coverage),
        began_at_(graph.record.began_at) {
    if (auto* handler = dynamic_cast<PythonHandler*>(&graph.handler)) {
      graph_ = std::dynamic_pointer_cast<Guarded>(handler->listener);
      TORCH_CHECK(graph_ && !graph_->has_holes, "some calls were missed");
      graph_->used = graph.usedAddresses();
      for (const BlockPtr& block : graph.pool_births) {
        if (block->died == 0) {
          graph_->born.insert(block->address);
        }
      }
    }
  }

  ~GuardCheck() override {
    if (verdict_) {
      destroyWithGil(std::make_unique<decltype(verdict_)>(std::move(verdict_)));
    }
  }

  bool isNeeded() const override {
    return graph_ != nullptr;
  }

  bool runsPython() const override {
    return true;
  }

  void collect(Question /*question*/, std::vector<Finding>& findings) override {
    if (graph_->is_watching && graph_->slots.empty()) {
      return;
    }
    std::exception_ptr interrupt;
    const auto ask = [&] {
      TORCH_CHECK(graph_->is_watching, "the capture's end was cut short");
      const Gil gil;
      try {
        append(*judge(), findings);
      } catch (const py::error_already_set& error) {
        if (error.matches(PyExc_Exception)) {
          throw;
        }
        interrupt = std::current_exception();
      }
    };
    // An error that a signal handler raised does not come a second time.
    if (!coverage_->attempt(kAllGuards, ask)) {
      coverage_->attempt(kAllGuards, ask);
    }
    if (interrupt) {
      std::rethrow_exception(interrupt);
    }
  }

 private:
  // See Failure in strict/_guard.py.
  using Failure = std::tuple<
      std::array<std::string, 3>,
      uintptr_t,
      std::string,
      std::string,
      Address>;
  struct Verdict {
    uint64_t generation = 0;
    // The slots that differ from the capture, with their frozen values.
    std::vector<std::pair<size_t, py::object>> changes;
    // Each with an address without whose input it no longer matters, or 0.
    std::vector<std::pair<Finding, Address>> findings;
  };

  // The last verdict stands for as long as the same values differ. Only a whole
  // one is stored, so this may be interrupted or entered again at any point.
  std::shared_ptr<Verdict> judge() {
    auto verdict = std::make_shared<Verdict>(Verdict{generation});
    auto& changes = verdict->changes;
    for (size_t i = 0; i < graph_->slots.size(); ++i) {
      const auto& [reference, path, then] = graph_->slots[i];
      PyObject* owner = nullptr;
      if (PyWeakref_GetRef(reference.ptr(), &owner) == 1) {
        auto now =
            freeze(lookUp(py::reinterpret_steal<py::object>(owner), path));
        if (!isSame(now, then)) {
          changes.emplace_back(i, std::move(now));
        }
      }
    }
    if (changes.empty()) {
      return verdict;
    }
    auto last = (std::lock_guard(mutex_), verdict_);
    const auto same = [](auto& one, auto& other) {
      return one.first == other.first && isSame(one.second, other.second);
    };
    if (last && last->generation == verdict->generation &&
        last->changes.size() == changes.size() &&
        std::equal(
            changes.begin(), changes.end(), last->changes.begin(), same)) {
      return last;
    }
    const py::tuple asked = py::make_tuple(changes, verdict->generation);
    for (auto& [texts, owner, name, problem, address] :
         callMethod(graph_->guards, "failures", asked)
             .cast<std::vector<Failure>>()) {
      Use use;
      use.trace = graph_->traceOf(owner);
      use.exact_trace = use.trace.owner != nullptr;
      use.trace = use.exact_trace ? use.trace : began_at_;
      const uint64_t id = c10::get_hash(owner, name);
      verdict->findings.emplace_back(
          findingAbout(diagnosisOf(texts), id, name, problem, use), address);
    }
    last = verdict;
    const std::lock_guard lock(mutex_);
    verdict_.swap(last);
    return verdict;
  }

  void append(const Verdict& verdict, std::vector<Finding>& findings) {
    std::set<uint64_t> rebound;
    for (auto [finding, address] : verdict.findings) {
      const auto input = inputs_.liveInputAt(address);
      if (input && finding.diagnosis == &kRebound) {
        finding.input = *input;
        if (!rebound.insert(input->id).second) {
          continue;
        }
      } else if (input) {
        finding.input.uses = {input->uses.front()};
      }
      // Once the old tensor is freed, dead-input says more.
      if (input || address == 0) {
        findings.push_back(std::move(finding));
      }
    }
  }

  WatchList& inputs_;
  const std::shared_ptr<Coverage> coverage_;
  const Trace began_at_;
  std::shared_ptr<Guarded> graph_;
  // Guards the pointer alone. No Python runs under it.
  std::mutex mutex_;
  std::shared_ptr<Verdict> verdict_;
};

// The other kinds of guard are defined in Python.
const CheckType kGuardCheck{
    kRebound.kind,
    "Rebinding",
    /*strict_only=*/true,
    makeCheck<GuardCheck>};

const Layer kGuardLayer([](py::module& module) {
  checkTypes().push_back(&kGuardCheck);
  py::class_<Guarded, std::shared_ptr<Guarded>>(
      module, "Log", py::module_local())
      .def_readonly("modules", &Guarded::modules)
      .def_readonly("flags", &Guarded::flags)
      .def_readonly("assigned", &Guarded::assigned)
      .def_readonly("steps", &Guarded::steps)
      .def(
          "ran_compiled_code",
          [](Guarded& it) { return it.ran_compiled_code.load(); })
      .def(
          "made",
          [](Guarded& it, py::handle tensor) {
            return it.born.count(dataAddress(tensor)) != 0;
          })
      .def("first_use", &Guarded::firstUse)
      .def("search", &Guarded::search)
      .def("close", &Guarded::close)
      .def("watch", &Guarded::watch);
  module.def("open_log", [](PythonHandler& handler) {
    const std::shared_ptr<Guarded> log(new Guarded(), [](Guarded* it) {
      destroyWithGil(std::unique_ptr<Guarded>(it));
    });
    CallLog::open(log);
    handler.listener = log;
    return log;
  });
  module.def("report_calls_of", [](py::handle function, uint8_t event) {
    reportCallsOf(function, static_cast<Event>(event));
  });
  module.def("look_up", &lookUp);
  module.def("freeze", [](py::handle value) { return freeze(value); });
});

} // namespace
} // namespace torch::cuda::liveness
