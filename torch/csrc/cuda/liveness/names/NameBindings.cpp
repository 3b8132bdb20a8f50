#include <ATen/cuda/liveness/record/Arguments.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <torch/csrc/cuda/liveness/Layers.h>
#include <torch/csrc/cuda/liveness/PythonHandler.h>
#include <torch/csrc/cuda/liveness/PythonStack.h>
#include <torch/csrc/cuda/liveness/names/Callers.h>
#include <torch/csrc/cuda/liveness/names/Modules.h>

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

// Notes the optimizers and the outermost modules whose calls use an input.
struct OwnerObserver final : OpObserver {
  explicit OwnerObserver(py::dict found)
      : owners(std::make_unique<py::dict>(std::move(found))) {}
  C10_DISABLE_COPY_AND_ASSIGN(OwnerObserver);
  ~OwnerObserver() override {
    destroyWithGil(std::move(owners));
  }

  void onNewInput() override {
    if (!canUsePython() || PyGILState_GetThisThreadState() == nullptr) {
      return;
    }
    const Gil gil;
    const py::error_scope pending_error;
    for (const py::object& caller : findCallers(kOptimizerStep, kModuleCall)) {
      if (isOptimizer(caller.ptr()) || isModule(caller.ptr())) {
        (*owners)[py::int_(idOf(caller))] = py::weakref(py::handle(caller));
      }
    }
  }

  // Weak references, by id.
  std::unique_ptr<py::dict> owners;
};

// It counts an input once for each run of accesses to it.
size_t countInputsBornAfter(GraphChecker& checker, Tick time) {
  size_t count = 0;
  const Block* last = nullptr;
  for (const Access& access : checker.inputs().accesses) {
    const Block* block = access.block.get();
    count += block != nullptr && block->born > time &&
        block->memory != MemoryKind::Segment &&
        block->pool != checker.record().pool &&
        std::exchange(last, block) != block;
  }
  return count;
}

// Whether the module still has the graph's inputs under these names.
bool namesHold(
    GraphChecker& checker,
    py::handle module,
    const py::dict& names) {
  const auto holds = [&](Address address) {
    const py::int_ key(address);
    return !names.contains(key) || leadsTo(module, names[key], address);
  };
  for (const Access& access : checker.inputs().accesses) {
    const Address start = access.block ? access.block->address : access.address;
    if (!holds(access.address) || (start != access.address && !holds(start))) {
      return false;
    }
  }
  return true;
}

// Whether a capture allocated it since this one began, in a pool that is
// wanted.
bool isBornIn(
    const GraphChecker& checker,
    const at::Tensor& tensor,
    c10::function_ref<bool(PoolId)> is_wanted) {
  bool is_born = false;
  forEachPart(tensor, [&](const c10::TensorImpl& part) {
    const Address address =
        addressOf(*part.unsafe_storage().unsafeGetStorageImpl());
    const BlockPtr block = AllocationTable::global().locate(address);
    const BlockPtr segment = AllocationTable::global().segmentAt(address);
    is_born |= block && block->born > checker.record().opened &&
        is_wanted(segment ? segment->pool : block->pool);
  });
  return is_born;
}

bool made(const GraphChecker& checker, const at::Tensor& tensor) {
  return isBornIn(
      checker, tensor, [&](PoolId it) { return it == checker.record().pool; });
}

bool madeSinceStart(const GraphChecker& checker, const at::Tensor& tensor) {
  return isBornIn(
      checker, tensor, [](PoolId it) { return it != kDefaultPool; });
}

const Layer kNameLayer([](py::module& module) {
  py::reinterpret_borrow<CheckerClass>(module.attr("GraphChecker"))
      .def("made", made, NoGil())
      .def("made_since_start", madeSinceStart, NoGil());
  module.def("note_owners_in", [](py::dict owners, PythonHandler& handler) {
    handler.observers.push_back(
        std::make_shared<OwnerObserver>(std::move(owners)));
  });
  module.def("count_inputs_born_after", countInputsBornAfter);
  module.def("names_hold", namesHold);
  module.def("now", [] { return AllocationTable::global().now(); });
  module.def("names_by_address", &namesByAddress);
  module.def("data_address", py::overload_cast<py::handle>(&dataAddress));
  module.def("set_owner_classes", &setOwnerClasses);
});

} // namespace
} // namespace torch::cuda::liveness
