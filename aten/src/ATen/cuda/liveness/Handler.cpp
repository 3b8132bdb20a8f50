#include <ATen/cuda/liveness/Handler.h>

#include <ATen/cuda/CUDAGraphLiveness.h>
#include <c10/cuda/liveness/Lock.h>
#include <c10/util/Type.h>

#include <algorithm>
#include <set>
#include <sstream>

namespace c10::cuda::liveness {
namespace {

constexpr size_t kMaxFindings = 3;

struct WarnedGaps : std::set<std::pair<std::string, std::vector<void*>>> {};

void printStack(std::ostream& out, const char* heading, const Trace& trace) {
  out << "  " << heading << " Traceback (C++):\n";
  for (const Frame& frame : nativeFrames(trace)) {
    // The dispatcher's templates fill most of a stack, and say nothing.
    if (!frame.function.empty() &&
        frame.function.find('<') == std::string::npos) {
      out << "    " << frame.function << " (" << frame.file << ")\n";
    }
  }
}

void printFinding(std::ostream& out, const Finding& finding) {
  const Input& input = finding.input;
  const Use& use = input.uses.front();
  out << '[' << finding.diagnosis->kind << "] ";
  if (input.memory == MemoryKind::None) {
    out << finding.name << ' '
        << (finding.problem.empty() ? finding.diagnosis->problem
                                    : finding.problem)
        << ".\n  Hint: " << finding.diagnosis->hint << '\n';
    return;
  }
  out << input.size << " bytes at 0x" << std::hex << input.address << std::dec
      << " on " << input.device;
  if (use.dtype != ScalarType::Undefined) {
    out << ", " << use.dtype << IntArrayRef(use.shape);
  }
  out << "\n  The memory " << finding.diagnosis->problem << ".\n  Used by "
      << (use.op.empty() ? "no op" : use.op) << " (" << toString(use.evidence)
      << ") " << demangle(std::string(use.kernel).c_str()) << '\n';
  printStack(out, "Creation", use.trace);
  printStack(out, "Deletion", finding.event);
  out << "  Hint: " << finding.diagnosis->hint << '\n';
}

std::string plainReport(ArrayRef<Finding> findings, const GraphInfo& graph) {
  const bool all_dead =
      std::none_of(findings.begin(), findings.end(), [](const Finding& each) {
        return each.input.alive;
      });
  std::ostringstream out;
  out << "CUDA graph replay detected " << findings.size()
      << (all_dead ? " dead tensor(s).\n" : " problem(s).\n");
  if (graph.number != 0) {
    out << "In graph " << graph.number << ".\n";
  }
  const size_t shown = std::min(findings.size(), kMaxFindings);
  for (const Finding& finding : findings.slice(0, shown)) {
    printFinding(out, finding);
  }
  if (shown < findings.size()) {
    out << "... and " << findings.size() - shown << " more.\n";
  }
  for (const CoverageGap& gap : graph.gaps) {
    out << '[' << gap.cause << "] The checker cannot see " << gap.what << ".\n";
  }
  return out.str();
}

} // namespace

bool Handler::report(
    std::vector<Finding> findings,
    const GraphInfo& graph,
    Action action) {
  if (action == Action::Raise) {
    throw at::cuda::CUDAGraphInputError(std::move(findings), graph);
  }
  TORCH_WARN(plainReport(findings, graph));
  return true;
}

void Handler::warn(const CoverageGap& gap) {
  const auto place =
      gap.trace.native ? *gap.trace.native : std::vector<void*>();
  const bool is_new = Locked<WarnedGaps>()->emplace(gap.what, place).second;
  if (is_new) {
    TORCH_WARN("The CUDA graph liveness check cannot see ", gap.what, ".");
  }
}

} // namespace c10::cuda::liveness

at::cuda::CUDAGraphInputError::CUDAGraphInputError(
    std::vector<GraphFinding> findings,
    GraphInfo graph)
    : c10::Error(
          {__func__, __FILE__, static_cast<uint32_t>(__LINE__)},
          c10::cuda::liveness::plainReport(findings, graph)),
      findings_(
          std::make_shared<std::vector<GraphFinding>>(std::move(findings))),
      graph_(std::make_shared<GraphInfo>(std::move(graph))) {}
