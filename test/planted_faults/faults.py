"""Small mistakes that a change to the checker could make. plant.py shows that a test notices each."""

from typing import NamedTuple


C10, ATEN = "c10/cuda/liveness/", "aten/src/ATen/cuda/liveness/"
RECORD, INPUTS, CHECKS = ATEN + "record/", ATEN + "inputs/", ATEN + "strict/"
BINDINGS, PYTHON = "torch/csrc/cuda/liveness/", "torch/cuda/graph_liveness/"
DEBUG = "test/test_cuda_graph_debug.py"
COMPARE, COVERAGE, GUARDS, KERNELS, MEMORY, SCALE, STREAMS, STRICT, SWITCH = (
    f"test/test_cuda_graph_liveness_{name}.py"
    for name in "compare coverage guards kernels memory scale streams strict switch".split()  # noqa: SIM905
)


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    suite: str


# fmt: off
FAULTS = [
    # The allocator's hook and the deleter's.
    Fault("frees-are-not-heard", C10 + "AllocatorWatcher.cpp", "table.freed(entry.addr_);", "", DEBUG),
    Fault("unmaps-are-not-heard", C10 + "AllocatorWatcher.cpp", "table.unmapped(entry.addr_, entry.size_);", "",
          DEBUG),
    Fault("older-blocks-are-unknown", C10 + "AllocatorWatcher.cpp", "if (block.allocated)", "if (false)", DEBUG),
    Fault("deleters-report-nothing", C10 + "DeleterHook.cpp", "hook.table->foreignFreed(hook.block);", "", MEMORY),
    # The node reader.
    Fault("first-parameter-is-skipped", RECORD + "NodeReader.cpp", "size_t i = 0; i < kernel.slots",
          "size_t i = 1; i < kernel.slots", KERNELS),
    Fault("copies-have-no-source", RECORD + "NodeReader.cpp",
          "side(Role::Source, copy.srcMemoryType, copy.srcHost, copy.srcDevice);", "", DEBUG),
    Fault("fills-are-not-read", RECORD + "NodeReader.cpp", "add(Role::Destination, fill.dst);", "", MEMORY),
    Fault("child-graphs-are-not-read", RECORD + "NodeReader.cpp", "read(inner, outer);", "", KERNELS),
    # Attribution.
    Fault("any-pointer-in-a-struct-counts", INPUTS + "Attribution.cpp", "isAten() && (in_struct ||",
          "isAten() && (false ||", KERNELS),
    Fault("unseen-arguments-do-not-count", INPUTS + "Attribution.cpp", "attribution.addUnseen(suspect, visit);", "",
          KERNELS),
    Fault("workspaces-are-unknown", INPUTS + "Workspaces.h", "block && block->memory == MemoryKind::Cached",
          "false", KERNELS),
    Fault("any-pool-is-the-graphs-own", RECORD + "Log.cpp", "segment->pool == record_.pool",
          "segment->pool != kDefaultPool", MEMORY),
    # Each strict check.
    Fault("tied-tensor-counts-as-rebound", PYTHON + "strict/_modules.py", "(self, *self.ties)", "[self]", STRICT),
    Fault("read-gradients-count-as-dropped", CHECKS + "DroppedGradientCheck.cpp", "if (isAnyRead())", "if (false)",
          STRICT),
    Fault("unmapped-host-memory-passes", CHECKS + "PageableMemoryCheck.cpp", "errno == ENOMEM", "errno == EINVAL",
          STRICT),
    Fault("rewritten-table-still-counts", CHECKS + "PointerTableCheck.cpp", "table.targets.list.clear();", "", STRICT),
    Fault("any-replay-overwrites", CHECKS + "PoolOverwriteCheck.cpp", " && other->touches(*value.block)", "", STRICT),
    Fault("reused-foreign-address-passes", CHECKS + "ForeignMemoryCheck.cpp", "now->id == id", "true",
          STRICT),
    Fault("ordered-free-counts-as-a-race", CHECKS + "FreedDuringReplayCheck.cpp", "milliseconds > kMinOverlapMs",
          "true", STRICT),
    Fault("cpu-tensors-never-change", CHECKS + "CpuTensorCheck.cpp", "then.size()) != 0", "0) != 0", GUARDS),
    Fault("constants-count-as-uncaptured", CHECKS + "UncapturedWorkCheck.cpp", "return operand.is_new &&",
          "return false &&", STREAMS),
    Fault("edges-order-nothing", CHECKS + "BranchRaceCheck.cpp", "order.areUnordered(node, reuse)", "true",
          STREAMS),
    Fault("values-are-not-compared", BINDINGS + "strict/Snapshot.cpp", "freeze(value).equal(then)", "true",
          GUARDS),
    Fault("real-numbers-are-not-compared", ATEN + "compare/Comparison.cpp", "bit_cast<uint64_t>(right.toDouble())",
          "bit_cast<uint64_t>(left.toDouble())", COMPARE),
    # What is kept from one capture to the next.
    Fault("named-modules-are-not-guarded", PYTHON + "strict/_module_log.py", ", *named_owners(tracker)", "", SCALE),
    Fault("dead-tensors-keep-their-names", PYTHON + "names/_tables.py", "if count(graph, table.made):", "if False:",
          SCALE),
    # The replay.
    Fault("replay-never-raises", PYTHON + "_reporter.py", "if raises:", "if False:", DEBUG),
    Fault("replay-never-asks", ATEN + "GraphChecker.h", " || inputs_.watched.hasNewDeaths()", "", DEBUG),
    Fault("strict-replay-is-not-noted", ATEN + "GraphChecker.cpp", "check.onLaunched(on);", "", STRICT),
    Fault("warnings-repeat", ATEN + "GraphChecker.cpp", "dismiss(findings, rules);", "",
          SWITCH),
    # Coverage.
    Fault("gaps-are-not-kept", C10 + "Coverage.cpp", "if (attempting != nullptr)", "if (false)", COVERAGE),
    Fault("blind-graph-passes", ATEN + "GraphChecker.cpp", "if (blind_ || !complete)", "if (false)",
          "test/simulated_cuda/test_faults.py"),
    Fault("later-block-is-blamed", CHECKS + "FreedDuringReplayCheck.cpp", "is_ours[input] = false;", "", STRICT),
]
# fmt: on
