#include <torch/csrc/cuda/liveness/PythonStack.h>

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/csrc/cuda/liveness/PythonFrames.h>

#include <map>
#include <memory>
#include <tuple>

namespace torch::cuda::liveness {
namespace {

using c10::cuda::liveness::Frame;

constexpr size_t kMaxFrames = 1024;
constexpr size_t kLineTableSample = 64;

std::string_view rawBytes(PyObject* text) {
  return {
      static_cast<const char*>(PyUnicode_DATA(text)),
      static_cast<size_t>(PyUnicode_GET_LENGTH(text)) * PyUnicode_KIND(text)};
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

// Tells a code object from an earlier one at the same address.
template <typename Text>
using Fingerprint = std::tuple<int, size_t, Text, Text, Text>;

Fingerprint<std::string_view> fingerprintOf(PyCodeObject* code) {
  PyObject* table = code->co_linetable;
  const std::string_view lines(
      PyBytes_AS_STRING(table), static_cast<size_t>(PyBytes_GET_SIZE(table)));
  return {
      code->co_firstlineno,
      lines.size(),
      rawBytes(code->co_name),
      rawBytes(code->co_filename),
      lines.substr(0, kLineTableSample)};
}

// From 3.12 on, a number that is cheaper to compare. 0 means none.
uint32_t versionOf([[maybe_unused]] const PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030C0000
  return code->co_version;
#else
  return 0;
#endif
}

// What is known of one offset in a code object.
struct Position {
  const Frame* frame = nullptr;
  // Null if the code has a version.
  std::unique_ptr<Fingerprint<std::string>> fingerprint;
  uint32_t version = 0;

  bool isStillOf(PyCodeObject* code) const {
    return frame != nullptr && version == versionOf(code) &&
        (version != 0 || *fingerprint == fingerprintOf(code));
  }
};

// Guarded by the stack store's lock, which our caller holds.
class Walker final : public c10::cuda::liveness::PythonWalker {
 public:
  void walk(c10::cuda::liveness::Stack& frames) override {
    // The exiting thread destroys the frames of daemon threads under them.
    if (!canUsePython()) {
      return;
    }
    PyThreadState* thread = PyGILState_GetThisThreadState();
    THPRawFrame cursor{};
    while (thread != nullptr && frames.size() < kMaxFrames &&
           THPRawFrame_next(thread, &cursor) != 0) {
      frames.push_back(positionAt(cursor.code, cursor.offset).frame);
    }
  }

  void keepOnly(const std::unordered_set<const void*>& frames) override {
    positions_.clear();
    for (auto next = frames_.begin(); next != frames_.end();) {
      next = frames.count(&next->second) == 0 ? frames_.erase(next) : ++next;
    }
  }

 private:
  const Position& positionAt(PyCodeObject* code, int offset) {
    Position& known = positions_[{code, offset}];
    if (!known.isStillOf(code)) {
      const Frame* frame = intern(
          {toUtf8(code->co_filename),
           toUtf8(code->co_name),
           std::max(PyCode_Addr2Line(code, offset), 0)});
      const uint32_t version = versionOf(code);
      known = {
          frame,
          version == 0
              ? std::make_unique<Fingerprint<std::string>>(fingerprintOf(code))
              : nullptr,
          version};
    }
    return known;
  }

  const Frame* intern(const Frame& frame) {
    return &frames_.try_emplace({frame.line, frame.file, frame.function}, frame)
                .first->second;
  }

  using Key = std::tuple<const PyCodeObject*, int>;
  ska::flat_hash_map<Key, Position, c10::hash<Key>> positions_;
  std::map<std::tuple<int, std::string, std::string>, Frame> frames_;
};

} // namespace

bool canUsePython() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsInitialized() != 0 && Py_IsFinalizing() == 0;
#else
  return Py_IsInitialized() != 0 && _Py_IsFinalizing() == 0;
#endif
}

c10::cuda::liveness::PythonWalker* pythonWalker() {
  static auto* walker = new Walker();
  return walker;
}

} // namespace torch::cuda::liveness
