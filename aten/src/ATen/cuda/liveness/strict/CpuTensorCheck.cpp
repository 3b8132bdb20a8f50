#include <ATen/cuda/liveness/record/Numbers.h>
#include <ATen/cuda/liveness/strict/Strict.h>

#include <cstring>

namespace c10::cuda::liveness {
namespace {

constexpr Diagnosis kCpuTensorChanged{
    "changed-cpu-tensor",
    "changed",
    "",
    "A kernel is passed the value of a CPU tensor, and not its address. Keep "
    "it in a CUDA tensor, and update that in place."};

// A CPU tensor of one element that an op passed to its kernels by value.
struct CpuNumber {
  Use use;
  weak_intrusive_ptr<StorageImpl> storage;
  size_t offset = 0;
  std::string bytes;
};

// For each op. A copy reads its source anew at each replay. Another library's
// op may only branch on a number, and its program keep a graph for each branch.
std::vector<bool> passesNumbersByValue(const Record& record) {
  struct Deeds {
    bool launched = false;
    bool read_a_number = false;
    bool uploaded = false;
  };
  // Of each op's callees, which come after it.
  std::vector<Deeds> callees(record.ops.size());
  std::vector<bool> passes(record.ops.size());
  for (Index i = endOf(record.ops); i-- > 0;) {
    const Op& op = record.ops[i];
    const auto [launched, read_a_number, uploaded] = callees[i];
    const bool is_copy = op.type->name == "aten::copy_";
    passes[i] = op.kind == OpKind::Aten && !is_copy && !uploaded &&
        (op.has_launched || (launched && read_a_number));
    if (op.parent != kNone) {
      const auto tensors = op.operands.of(record.operands);
      Deeds& caller = callees[op.parent];
      caller.launched |= launched || op.has_launched;
      caller.read_a_number |= op.type->name == "aten::item";
      caller.uploaded |= uploaded ||
          (is_copy && op.has_launched && !tensors.empty() &&
           tensors.back().device.is_cpu());
    }
  }
  return passes;
}

// It costs a replay one comparison for each such tensor that is still alive.
class CpuTensorCheck final : public Check {
 public:
  explicit CpuTensorCheck(const CapturedGraph& graph) {
    const Record& record = graph.record;
    const std::vector<bool> passes = passesNumbersByValue(record);
    std::set<Address> seen;
    for (Index op = 0; op < record.ops.size(); ++op) {
      const Range operands = passes[op] ? record.ops[op].operands : Range();
      for (Index i = operands.begin; i < operands.end; ++i) {
        const Operand& tensor = record.operands[i];
        const ArrayRef<char> bytes = tensor.contents.of(record.bytes);
        // A kernel can be passed the address of a pinned tensor.
        if (bytes.size() != elementSize(tensor.dtype) ||
            tensor.sighting == kNone ||
            (tensor.memory != MemoryKind::Pageable &&
             !record.sizesOf(tensor).empty())) {
          continue;
        }
        const WeakStorage& storage = record.sightings[tensor.sighting].storage;
        if (storage && !storage->expired() && seen.insert(tensor.data).second) {
          numbers_.push_back(
              {useBy(record, op, i),
               *storage,
               tensor.data - tensor.storage,
               {bytes.begin(), bytes.end()}});
        }
      }
    }
  }

  bool isNeeded() const override {
    return !numbers_.empty();
  }

  void collect(Question /*question*/, std::vector<Finding>& findings) override {
    for (const auto& [use, reference, offset, then] : numbers_) {
      const auto storage = reference.lock();
      if (!storage || storage->nbytes() < offset + then.size()) {
        continue;
      }
      const auto* now = static_cast<const char*>(storage->data()) + offset;
      if (std::memcmp(now, then.data(), then.size()) != 0) {
        findings.push_back(findingAbout(
            kCpuTensorChanged,
            use.address,
            "A CPU tensor",
            "was " + numberText(readNumber(use.dtype, then.data())) +
                " and is " + numberText(readNumber(use.dtype, now)),
            use));
      }
    }
  }

 private:
  std::vector<CpuNumber> numbers_;
};

const bool kCpuTensorCheck = registerCheck(
    {kCpuTensorChanged.kind, "Change", kStrict, 70, makeCheck<CpuTensorCheck>});

} // namespace

} // namespace c10::cuda::liveness
