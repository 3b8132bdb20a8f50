#include <torch/csrc/cuda/liveness/PythonStack.h>

#include <torch/csrc/cuda/liveness/PythonFrames.h>
#include <torch/csrc/profiler/combined_traceback.h>
#include <torch/csrc/utils/pybind.h>

namespace torch::cuda::liveness {
namespace {

using c10::cuda::liveness::Frame;
using c10::cuda::liveness::PythonStack;

// Null on a thread that has never run Python. At exit, the main thread destroys
// the frames of daemon threads under them.
PyThreadState* pythonThread() {
  return canUsePython() ? PyGILState_GetThisThreadState() : nullptr;
}

struct GatheredStack final : PythonStack {
  std::shared_ptr<CapturedTraceback> traceback = CapturedTraceback::gather(
      /*python=*/true,
      /*script=*/false,
      /*cpp=*/false);

  std::vector<Frame> frames() const override {
    std::vector<Frame> frames;
    if (!canUsePython()) {
      return frames;
    }
    const Gil gil;
    const py::error_scope pending_error;
    const SymbolizedTracebacks all = symbolize({traceback.get()});
    for (const uint64_t index : all.tracebacks.at(0)) {
      const unwind::Frame& frame = all.all_frames.at(index);
      frames.push_back(
          {frame.filename, frame.funcname, static_cast<int>(frame.lineno)});
    }
    return frames;
  }
};

std::shared_ptr<const PythonStack> gather() {
  if (pythonThread() == nullptr) {
    return nullptr;
  }
  const Gil gil;
  return PyEval_GetFrame() != nullptr ? std::make_shared<GatheredStack>()
                                      : nullptr;
}

// PyUnicode_AsUTF8 would write to the string. Surrogates pass through.
std::string toUtf8(PyObject* text) {
  std::string bytes;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) {
    const Py_UCS4 point = PyUnicode_READ_CHAR(text, i);
    const int tail = (point > 0x7F) + (point > 0x7FF) + (point > 0xFFFF);
    const unsigned marker = tail == 0 ? 0 : 0xFF80U >> tail;
    bytes.push_back(static_cast<char>(marker | (point >> (6 * tail))));
    for (int shift = 6 * (tail - 1); shift >= 0; shift -= 6) {
      bytes.push_back(static_cast<char>(0x80U | ((point >> shift) & 0x3FU)));
    }
  }
  return bytes;
}

struct CopiedStack final : PythonStack {
  std::vector<Frame> copies;

  std::vector<Frame> frames() const override {
    return copies;
  }
};

// A tensor is freed without the GIL, and under the allocator's lock. A thread's
// own frames cannot change meanwhile, so this reads them as they lie.
std::shared_ptr<const PythonStack> copyWithoutGil() {
  PyThreadState* thread = pythonThread();
  auto stack = std::make_shared<CopiedStack>();
  THPRawFrame cursor{};
  while (thread != nullptr && THPRawFrame_next(thread, &cursor) != 0) {
    const int line = std::max(PyCode_Addr2Line(cursor.code, cursor.offset), 0);
    stack->copies.push_back(
        {toUtf8(cursor.code->co_filename), toUtf8(cursor.code->co_name), line});
  }
  return stack->copies.empty() ? nullptr : stack;
}

} // namespace

bool canUsePython() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsInitialized() != 0 && Py_IsFinalizing() == 0;
#else
  return Py_IsInitialized() != 0 && _Py_IsFinalizing() == 0;
#endif
}

c10::cuda::liveness::StackSources stackSources() {
  return {unwind::unwind, gather, copyWithoutGil};
}

} // namespace torch::cuda::liveness
