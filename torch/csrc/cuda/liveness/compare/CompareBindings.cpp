#include <ATen/cuda/liveness/compare/Comparison.h>
#include <torch/csrc/cuda/liveness/Layers.h>

#include <algorithm>

namespace torch::cuda::liveness {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

auto liveBlocksOf(const GraphChecker& checker) {
  const Record& record = checker.record();
  std::vector<std::tuple<Address, size_t, std::string>> outputs;
  for (const Allocation& each :
       AllocationTable::global().liveBlocksOf(record.pool, record.opened)) {
    outputs.emplace_back(each.address, each.size, each.device.str());
  }
  return outputs;
}

// Those that its ops were passed, which another capture must register too.
std::vector<at::Generator> generatorsOf(const GraphChecker& checker) {
  std::vector<at::Generator> generators;
  for (const Value& each : checker.record().values) {
    const auto generator =
        each.value.isGenerator() ? each.value.toGenerator() : at::Generator();
    if (generator.defined() && generator.device().is_cuda() &&
        std::count(generators.begin(), generators.end(), generator) == 0) {
      generators.push_back(generator);
    }
  }
  return generators;
}

auto namedModesOf(GraphChecker& checker) {
  std::vector<std::tuple<bool, bool, std::string, bool, int>> modes;
  for (const auto& [grad, inference, dtype, caches, depth] : modesOf(checker)) {
    const bool casts = dtype != c10::ScalarType::Undefined;
    const std::string name(casts ? c10::getDtypeNames(dtype).first : "");
    modes.emplace_back(grad, inference, name, caches, depth);
  }
  return modes;
}

size_t countLaunches(const GraphChecker& checker, std::string_view name) {
  const auto& ops = checker.record().ops;
  return std::count_if(ops.begin(), ops.end(), [&](const Op& op) {
    return op.has_launched && op.type->name == name;
  });
}

const Layer kCompareLayer([](py::module& module) {
  py::reinterpret_borrow<CheckerClass>(module.attr("GraphChecker"))
      .def("compare_with", compare, NoGil())
      .def("count_launches", countLaunches)
      .def("generators", generatorsOf)
      .def(
          "has_backward",
          [](GraphChecker& it) { return it.record().has_backward; })
      .def("modes", namedModesOf)
      .def(
          "note_launches",
          [](GraphChecker& it, const py::args&) { it.noteLaunches(); })
      .def("outputs", liveBlocksOf, NoGil());
  module.def(
      "launch_allocations",
      [](Address graph) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        launchAllocations(reinterpret_cast<CUgraph>(graph));
      },
      NoGil());
  module.def(
      "reach_autocast_depth", [](int it) { autocastDepthToReach() = it; });
  module.def(
      "request_private_capture", [] { threadRequest().is_private = true; });
  module.def(
      "release_with_own_workspaces", [](PoolId pool, py::handle release) {
        releaseWithOwnWorkspaces(
            pool, c10::cuda::getCurrentCUDAStream().stream(), [&] {
              release();
            });
      });
});

} // namespace
} // namespace torch::cuda::liveness
