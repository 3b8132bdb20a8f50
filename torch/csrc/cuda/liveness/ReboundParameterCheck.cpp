#include <ATen/cuda/liveness/checks/Check.h>
#include <torch/csrc/cuda/liveness/DictChanges.h>
#include <torch/csrc/cuda/liveness/Modules.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/SlotWatcher.h>

namespace c10::cuda::liveness {
namespace {

namespace python = torch::cuda::liveness;

constexpr Diagnosis kRebound{
    "rebound-parameter",
    "rebound",
    "holds the old value of a parameter or buffer that now lives elsewhere",
    "The graph still reads the old value. Update it in place with copy_(), "
    "load state without assign=True, or capture the graph again."};

// It costs a replay the address of each parameter and buffer that it reads.
class ReboundParameterCheck final : public Check {
 public:
  explicit ReboundParameterCheck(const CapturedGraph& graph)
      : inputs_(graph.watched) {
    auto* handler = dynamic_cast<python::PythonHandler*>(&graph.handler);
    const std::vector<Address> used = graph.usedAddresses();
    if (handler == nullptr || used.empty()) {
      return;
    }
    if (!python::kHasGil) {
      noteGap(
          "no-gil",
          "changes to modules and optimizers on a free-threaded Python");
      return;
    }
    const py::gil_scoped_acquire gil;
    python::ModuleWalker walker([&](auto& found) { watch(found, used); });
    for (const auto& [id, reference] : handler->modulesOf(graph.inputs)) {
      walker.visitOwn(reference());
    }
  }

  ~ReboundParameterCheck() override {
    python::destroyWithGil(std::move(watcher_));
  }

  bool isNeeded() const override {
    return !slots_.empty();
  }

  void collect(Question /*question*/, std::vector<Finding>& findings) override {
    std::map<Address, size_t> departures;
    std::set<uint64_t> reported;
    for (const Slot* slot : findRebound()) {
      // While one of the modules that shared a tensor still has it, the graph
      // may be that module's. And once it is freed, dead-input says more.
      auto input = ++departures[slot->address] == sharers_[slot->address]
          ? inputs_.liveInputAt(slot->used_at)
          : std::nullopt;
      if (input && reported.insert(input->id).second) {
        findings.push_back({&kRebound, std::move(*input), {}, {}, slot->name});
      }
    }
  }

 private:
  struct Slot {
    Address address;
    Address used_at;
    std::string name;
    // A buffer that changes shape is scratch space that grew, and its owner may
    // keep the old one on purpose. A parameter has no such excuse.
    std::optional<DimVector> buffer_shape;
  };

  void watch(const python::ModuleTensor& found, ArrayRef<Address> used) {
    const at::Tensor& tensor = found.tensor;
    const Address start = python::dataAddress(tensor);
    // Parameters can be views of one buffer, of which the graph reads only
    // some.
    const auto* use = std::lower_bound(used.begin(), used.end(), start);
    if (start == 0 || use == used.end() ||
        *use >= start + tensor.numel() * tensor.itemsize()) {
      return;
    }
    watcher_->add(found);
    Slot& slot = slots_.emplace_back(Slot{start, *use});
    slot.name = std::string(Py_TYPE(found.module.ptr())->tp_name) + "." +
        PyUnicode_AsUTF8(found.key.ptr());
    if (!found.is_parameter && !tensor.is_nested()) {
      slot.buffer_shape = DimVector(tensor.sizes());
    }
    ++sharers_[start];
  }

  std::vector<const Slot*> findRebound() {
    std::vector<const Slot*> rebound;
    const python::Gil gil;
    for (const auto& [position, tensor] : watcher_->moved()) {
      const auto& shape = slots_[position].buffer_shape;
      if (!shape || (!tensor->is_nested() && tensor->sizes().equals(*shape))) {
        rebound.push_back(&slots_[position]);
      }
    }
    return rebound;
  }

  WatchList& inputs_;
  std::unique_ptr<python::SlotWatcher> watcher_ =
      std::make_unique<python::SlotWatcher>();
  std::vector<Slot> slots_;
  ska::flat_hash_map<Address, size_t> sharers_;
};

} // namespace

extern const CheckType kReboundParameterCheck{
    kRebound.kind,
    "Rebinding",
    /*strict_only=*/true,
    makeCheck<ReboundParameterCheck>};

} // namespace c10::cuda::liveness
