#include <torch/csrc/cuda/liveness/Converter.h>

#include <c10/cuda/liveness/Stacks.h>
#include <c10/util/Type.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>

namespace torch::cuda::liveness {

// NOLINTNEXTLINE(google-build-using-namespace)
using namespace c10::cuda::liveness;

static py::object decode(std::string_view text) {
  const auto size = static_cast<Py_ssize_t>(text.size());
  PyObject* result = PyUnicode_DecodeUTF8(text.data(), size, "surrogatepass");
  if (result == nullptr) {
    PyErr_Clear();
    result = PyUnicode_DecodeUTF8(text.data(), size, "backslashreplace");
  }
  return py::reinterpret_steal<py::object>(result);
}

py::tuple Converter::convert(const std::vector<Frame>& frames) {
  py::list outermost_first;
  for (auto at = frames.rbegin(); at != frames.rend(); ++at) {
    outermost_first.append(
        types_.attr("Frame")(decode(at->file), at->line, decode(at->function)));
  }
  return outermost_first;
}

py::object Converter::convert(const Trace& trace) {
  py::object& stacks = stacks_[{trace.python.get(), trace.native.get()}];
  if (!stacks) {
    converted_.push_back(trace);
    stacks = types_.attr("Stacks")(
        convert(pythonFrames(trace)), convert(nativeFrames(trace)));
  }
  return stacks;
}

py::object Converter::convert(const Input& input, const std::string& name) {
  py::list uses;
  for (const Use& use : input.uses) {
    const std::string symbol(use.kernel);
    const bool typed = use.dtype != c10::ScalarType::Undefined;
    uses.append(types_.attr("Use")(
        use.address,
        decode(use.op),
        // c10::demangle would read a kernel named "f" as the type float.
        decode(
            symbol.rfind("_Z", 0) == 0 ? c10::demangle(symbol.c_str())
                                       : symbol),
        toString(use.evidence),
        typed ? getTHPDtype(use.dtype)->name : "",
        py::tuple(py::cast(std::vector(use.shape.begin(), use.shape.end()))),
        convert(use.trace),
        use.exact_trace));
  }
  return types_.attr("ExternalInput")(
      input.address,
      input.size,
      input.device.str(),
      toString(input.memory),
      input.alive,
      decode(name),
      py::tuple(uses));
}

py::object Converter::convert(const Finding& finding) {
  const auto& [kind, cause, problem, hint] = *finding.diagnosis;
  const auto& [state, address, size, made_at] = finding.holder;
  return types_.attr("Finding")(
      kind,
      cause,
      decode(finding.problem.empty() ? problem : finding.problem),
      hint,
      convert(finding.input, finding.name),
      convert(finding.event),
      types_.attr("Holder")(toString(state), address, size, convert(made_at)),
      convert(here_.python ? here_ : here_ = captureTrace(/*with_cpp=*/false)),
      /*pid=*/0,
      /*rank=*/py::none());
}

py::object Converter::convert(const CoverageGap& gap) {
  return types_.attr("CoverageGap")(
      gap.cause, decode(gap.what), convert(gap.trace));
}

py::object Converter::convert(const GraphInfo& graph) {
  py::list gaps;
  for (const CoverageGap& gap : graph.gaps) {
    gaps.append(convert(gap));
  }
  return types_.attr("GraphInfo")(
      graph.number,
      /*label=*/"",
      convert(Trace{graph.began_at.python}),
      py::tuple(gaps));
}

} // namespace torch::cuda::liveness
