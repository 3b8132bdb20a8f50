#include <ATen/cuda/liveness/compare/Comparison.h>

#include <ATen/autocast_mode.h>
#include <ATen/cuda/liveness/compare/Text.h>
#include <ATen/cuda/liveness/record/Numbers.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/liveness/Spellings.h>
#include <c10/util/bit_cast.h>

#include <algorithm>
#include <cstring>

namespace c10::cuda::liveness {
namespace {

constexpr std::string_view kDifferentGraph = "different-graph";
constexpr Diagnosis kOtherNumber{
    kDifferentGraph,
    "number",
    "",
    "A graph keeps the numbers and shapes of its capture. Keep a number that "
    "changes in a CUDA tensor and update that in place, or capture a graph for "
    "each value."};
constexpr Diagnosis kOtherMemory{
    kDifferentGraph,
    "memory",
    "",
    "A graph keeps the addresses of its capture. Copy new data into the tensor "
    "that was captured, and do not rebind or swap it."};
constexpr Diagnosis kOtherLaunches{
    kDifferentGraph,
    "launches",
    "",
    "A graph keeps the branches of its capture, and repeats whatever was first "
    "set up there. Warm the step up before the capture, and capture a graph "
    "for each branch."};

constexpr Diagnosis kOtherKernels{
    kDifferentGraph,
    "kernels",
    "",
    "The ops are the same, but a setting such as TF32, cuDNN's or determinism "
    "now picks other kernels for them. Capture the graph again."};

constexpr size_t kMostDifferences = 5;
// A longer list is shown by its first element that differs.
constexpr size_t kLongestList = 8;
// Every allocator aligns a block at least so.
constexpr Address kAlignment = 256;

struct ModeObserver final : OpObserver {
  std::vector<OpModes> modes;

  void onOp(const OpStart& start, Capture& capture) override {
    namespace autocast = at::autocast;
    if (!start.is_outermost || !capture.log.isOnFirstThread()) {
      return;
    }
    // The depth can be read only by changing it, so this goes one too far.
    const int least = modes.empty() ? autocastDepthToReach() : 0;
    while (autocast::increment_nesting() <= least) {
    }
    const OpModes now{
        GradMode::is_enabled(),
        InferenceMode::is_enabled(),
        autocast::is_autocast_enabled(at::kCUDA)
            ? autocast::get_autocast_dtype(at::kCUDA)
            : ScalarType::Undefined,
        autocast::is_autocast_cache_enabled(),
        autocast::decrement_nesting()};
    if (std::find(modes.begin(), modes.end(), now) == modes.end()) {
      modes.push_back(now);
    }
  }
};

// It finds nothing, and only keeps what a comparison needs beside the record.
struct Compared final : Check {
  explicit Compared(const CapturedGraph& graph)
      : modes(static_cast<ModeObserver*>(graph.observer)->modes),
        history(graph.is_private ? graph.history : History()) {}

  static const Compared& of(GraphChecker& graph) {
    const Check* check = graph.find(kDifferentGraph);
    if (check == nullptr || graph.isBlind() || graph.coverage().hasErrors()) {
      graph.throwUnchecked();
    }
    return *static_cast<const Compared*>(check);
  }

  const std::vector<OpModes> modes;
  const History history;
};

const bool kComparison = registerCheck(
    {kDifferentGraph,
     "Change",
     "",
     110,
     makeCheck<Compared>,
     makeObserver<ModeObserver>});

// ATen's ops stand for their kernels, whose parameters hold garbage and the
// state of generators. All other nodes stand for themselves.
struct Launch {
  std::string_view name;
  const Node* node = nullptr;
  bool is_op = false;
};

// NCCL's parameters differ at each launch.
bool isNccls(const Node& node) {
  return spelling::mentions(node.kernel, spelling::kNcclKernels);
}

std::vector<Launch> launchesOf(const Record& record) {
  // A detailed log can notice the nodes of a fork sooner, but the driver lists
  // them in the same order. Those inside another node follow the last one.
  std::map<const void*, size_t> positions;
  for (const void* handle : record.handles) {
    positions.emplace(handle, positions.size());
  }
  std::multimap<size_t, const Node*> nodes;
  size_t position = 0;
  for (const Node& node : record.nodes) {
    const auto found = positions.find(node.handle);
    position = found != positions.end() ? found->second : position;
    nodes.emplace(position, &node);
  }
  std::vector<Launch> launches;
  std::set<Index> ops;
  for (const auto& [unused, node] : nodes) {
    const OpKind kind = record.kindOf(*node);
    if (kind != OpKind::Aten) {
      launches.push_back({node->kernel, node});
    }
    // Another library's op is compared too, if its kernel cannot be in full.
    const auto parameters = node->parameters.of(record.parameters);
    const bool is_opaque =
        isNccls(*node) ||
        std::any_of(
            parameters.begin(), parameters.end(), [](const Parameter& it) {
              return it.bytes.end - it.bytes.begin > sizeof(Address);
            });
    if ((kind == OpKind::Aten ||
         (kind == OpKind::OtherOperator && is_opaque)) &&
        ops.insert(node->op).second) {
      launches.push_back(
          {record.ops[node->op].type->name, node, /*is_op=*/true});
    }
  }
  return launches;
}

// What an op was given at one position, or returned.
struct Argument {
  std::vector<const Operand*> tensors;
  std::vector<IValue> values;
  bool is_list = false;
};
constexpr int kResult = 1 << 16;

// One of the two captures.
struct Side {
  explicit Side(GraphChecker& graph)
      : record(graph.record()), launches(launchesOf(record)) {
    for (const Input& input : graph.listInputs()) {
      // Each stream has a workspace of its own.
      if (input.memory != MemoryKind::Segment &&
          input.uses.front().evidence != Evidence::Workspace) {
        Address& end = lasting[input.address];
        end = std::max(end, input.address + std::max<size_t>(input.size, 1));
      }
    }
  }

  // All other memory lies elsewhere in each capture.
  bool lasts(Address address) const {
    const auto after = lasting.upper_bound(address);
    return after != lasting.begin() && address < std::prev(after)->second;
  }

  std::string placeOf(Address address) const {
    return str(
        lasts(address) ? "the memory" : "a temporary",
        " at 0x",
        std::hex,
        address);
  }

  std::map<int, Argument> argumentsOf(const Op& op) {
    std::map<int, Argument> arguments;
    const bool is_copy = op.type->name == "aten::copy_";
    const auto tensors = op.operands.of(record.operands);
    if (is_copy && tensors.size() == 2 && tensors[1].device.is_cuda()) {
      downloads.insert(tensors[0].storage);
    }
    for (const Operand& tensor : tensors) {
      const ArrayRef<char> bytes = tensor.contents.of(record.bytes);
      // A copy reads a pinned number anew at each replay.
      if (!bytes.empty() && record.sizesOf(tensor).empty() && !is_copy) {
        arguments[tensor.argument].values.push_back(
            readNumber(tensor.dtype, bytes.data()));
      } else {
        arguments[tensor.argument].tensors.push_back(&tensor);
      }
    }
    for (const auto& [value, position, in_list] : op.values.of(record.values)) {
      arguments[position].values.push_back(value);
      arguments[position].is_list = in_list;
    }
    for (const Operand& result : op.results.of(record.operands)) {
      if (result.device.is_cuda()) {
        arguments[kResult].tensors.push_back(&result);
      }
    }
    return arguments;
  }

  std::string textOf(const Argument& argument) const {
    std::vector<std::string> texts;
    std::transform(
        argument.values.begin(),
        argument.values.end(),
        std::back_inserter(texts),
        valueText);
    for (const Operand* tensor : argument.tensors) {
      texts.push_back(layoutText(record, *tensor));
    }
    return argument.is_list || texts.size() != 1 ? "[" + Join(", ", texts) + "]"
                                                 : texts[0];
  }

  // Empty unless it was a small host tensor that the step itself filled. Bytes
  // and large integers can be a table of pointers to temporaries.
  std::string contentsOf(const Operand& tensor) const {
    const ArrayRef<char> bytes = tensor.contents.of(record.bytes);
    if (bytes.empty() || lasts(tensor.data) ||
        downloads.count(tensor.storage) != 0 || tensor.dtype == kByte) {
      return "";
    }
    std::vector<std::string> texts;
    for (size_t at = 0; at < bytes.size(); at += elementSize(tensor.dtype)) {
      const IValue number = readNumber(tensor.dtype, &bytes[at]);
      texts.push_back(
          number.isInt() && number.toInt() > UINT32_MAX ? "*"
                                                        : numberText(number));
    }
    return "[" + Join(", ", texts) + "]";
  }

  const Record& record;
  const std::vector<Launch> launches;
  // The end of each input, by its start.
  std::map<Address, Address> lasting;
  // The host storages that the graph itself fills.
  std::set<Address> downloads;
};

bool isSameValue(const IValue& left, const IValue& right) {
  if (left.isDouble() && right.isDouble()) {
    return bit_cast<uint64_t>(left.toDouble()) ==
        bit_cast<uint64_t>(right.toDouble());
  }
  return left.tagKind() == right.tagKind() &&
      valueText(left) == valueText(right);
}

// Whether it points at memory that a capture could have allocated.
bool mayBeTemporary(Address address) {
  if (AllocationTable::global().locate(address)) {
    return true;
  }
  const auto allocation = driverAllocationAt(address);
  return allocation && allocation->device.is_cpu();
}

// Whether eight bytes of unknown type differ as a flag's padding would, with a
// 32-bit field before or after it.
bool mayDifferInPadding(uint64_t then, uint64_t now) {
  const uint64_t changed = then ^ now;
  const auto high = static_cast<int32_t>(now >> 32U);
  if ((changed & ~uint64_t{0xFFFFFF00}) == 0) {
    return high != 0 && high != -1;
  }
  return changed << 24U == 0 && now << 24U != 0 &&
      !(isEverydayNumber(bit_cast<double>(then)) &&
        isEverydayNumber(bit_cast<double>(now)));
}

// Each method returns whether it has found a difference. The first in a launch
// is enough, since the others follow from it.
class Comparison {
 public:
  Comparison(GraphChecker& then, GraphChecker& now, const History& history)
      : then_(then), now_(now), history_(history) {}

  std::vector<Finding> run() {
    const auto& before = then_.launches;
    const auto& after = now_.launches;
    const size_t count = std::max(before.size(), after.size());
    for (; at_ < count && findings_.size() < kMostDifferences; ++at_) {
      const auto name_in = [&](const std::vector<Launch>& launches) {
        return at_ < launches.size() ? nameOfLaunch(launches[at_].name)
                                     : "nothing";
      };
      // What follows can no longer be paired.
      if (at_ >= std::min(before.size(), after.size()) ||
          before[at_].name != after[at_].name) {
        add(kOtherLaunches,
            str("launch ", at_ + 1),
            name_in(before),
            name_in(after));
        break;
      }
      const Node& old = *before[at_].node;
      const Node& node = *after[at_].node;
      if (after[at_].is_op) {
        compareOps(then_.record.ops[old.op], now_.record.ops[node.op]);
      } else if (!isNccls(node)) {
        compareNodes(old, node);
      }
    }
    if (findings_.empty()) {
      compareKernels();
    }
    return std::move(findings_);
  }

 private:
  bool compareOps(const Op& then, const Op& now) {
    auto before = then_.argumentsOf(then);
    auto after = now_.argumentsOf(now);
    for (const auto& entry : before) {
      after.try_emplace(entry.first);
    }
    return std::any_of(after.begin(), after.end(), [&](const auto& entry) {
      const bool is_result = entry.first == kResult;
      subject_ =
          is_result ? "the result" : "argument " + std::to_string(entry.first);
      time_ = is_result ? now.ended : now.began;
      return compareArguments(before[entry.first], entry.second);
    });
  }

  bool compareArguments(const Argument& then, const Argument& now) {
    const size_t old_length = then.values.size() + then.tensors.size();
    const size_t length = now.values.size() + now.tensors.size();
    const bool is_long = std::max(old_length, length) > kLongestList;
    if (old_length != length &&
        (is_long || (!then.tensors.empty() && !now.tensors.empty()))) {
      return old_length < length
          ? add(kOtherNumber, subject(), "shorter", "longer")
          : add(kOtherNumber, subject(), "longer", "shorter");
    }
    const auto [old, value] = std::mismatch(
        then.values.begin(),
        then.values.end(),
        now.values.begin(),
        now.values.end(),
        isSameValue);
    if (is_long && old != then.values.end() && value != now.values.end()) {
      return add(kOtherNumber, subject(), valueText(*old), valueText(*value));
    }
    if (old != then.values.end() || value != now.values.end() ||
        old_length != length) {
      return add(kOtherNumber, subject(), then_.textOf(then), now_.textOf(now));
    }
    return !std::equal(
        then.tensors.begin(),
        then.tensors.end(),
        now.tensors.begin(),
        [&](auto* left, auto* right) {
          return !compareTensors(*left, *right);
        });
  }

  bool compareTensors(const Operand& then, const Operand& now) {
    if (then.dtype != now.dtype ||
        then.layout.of(then_.record.numbers) !=
            now.layout.of(now_.record.numbers)) {
      // The stride of a dimension of one element means nothing.
      const std::string old_layout = layoutText(then_.record, then);
      if (const std::string layout = layoutText(now_.record, now);
          layout != old_layout) {
        return add(kOtherNumber, subject(), old_layout, layout);
      }
    }
    if (compareMemory(
            then.data,
            now.data,
            then.data - then.storage == now.data - now.storage,
            time_)) {
      return true;
    }
    const std::string old_contents = then_.contentsOf(then);
    const std::string contents = now_.contentsOf(now);
    return old_contents != contents && !old_contents.empty() &&
        !contents.empty() &&
        add(kOtherNumber, subject(), old_contents, contents);
  }

  bool compareMemory(Address then, Address now, bool is_same_part, Tick after) {
    if (then == now) {
      return false;
    }
    if (then_.lasts(then) || now_.lasts(now)) {
      return add(
          kOtherMemory, subject(), then_.placeOf(then), now_.placeOf(now));
    }
    // A temporary must stand for the same one wherever it appears.
    const auto [block, is_ambiguous] = history_.during(now, after, time_);
    const bool is_same = !block || is_ambiguous ||
        shifts_.emplace(block->born, now - then).first->second == now - then;
    return !(is_same_part && is_same) &&
        add(kOtherMemory,
            subject(),
            "one temporary",
            "another, or another part of it");
  }

  bool compareNodes(const Node& then, const Node& now) {
    constexpr std::array kRoles{
        "argument ",
        "the arguments",
        "the source",
        "the destination",
        "the size",
        "the value"};
    constexpr std::array kGeometry{
        "grid's x",
        "grid's y",
        "grid's z",
        "block's x",
        "block's y",
        "block's z",
        "shared memory"};
    const auto before = then.parameters.of(then_.record.parameters);
    const auto after = now.parameters.of(now_.record.parameters);
    time_ = now.by;
    for (size_t i = 0; i < std::max(before.size(), after.size()); ++i) {
      if (i >= std::min(before.size(), after.size()) ||
          before[i].role != after[i].role) {
        return add(
            kOtherLaunches,
            str("launch ", at_ + 1),
            "one copy or fill",
            "another");
      }
      const ArrayRef<char> old = before[i].bytes.of(then_.record.bytes);
      const ArrayRef<char> bytes = after[i].bytes.of(now_.record.bytes);
      if (old == bytes) {
        continue;
      }
      const Parameter::Role role = after[i].role;
      subject_ = kRoles.at(static_cast<size_t>(role)) +
          (role == Parameter::Role::Argument ? std::to_string(i) : "");
      std::vector<ParameterType> types = parameterTypesOf(now.kernel);
      if (types.size() != after.size()) {
        types.assign(
            after.size(),
            now.kernel.empty() ? ParameterType::Integer
                               : ParameterType::Unknown);
      }
      if (compareParameters(old, bytes, types[i], now)) {
        return true;
      }
    }
    for (size_t i = 0; i < kGeometry.size(); ++i) {
      if (then.geometry.at(i) != now.geometry.at(i)) {
        subject_ = str("the ", kGeometry.at(i));
        return add(
            kOtherNumber,
            subject(),
            str(then.geometry.at(i)),
            str(now.geometry.at(i)));
      }
    }
    return false;
  }

  // A struct's padding and unused fields hold garbage, and nothing tells where
  // they are. So only a pointer in it can be seen to differ.
  bool compareParameters(
      ArrayRef<char> then,
      ArrayRef<char> now,
      ParameterType type,
      const Node& node) {
    const bool is_struct =
        now.size() > sizeof(Address) || type == ParameterType::Struct;
    for (size_t at = 0; at < std::min(then.size(), now.size());
         at += sizeof(Address)) {
      uint64_t old = 0;
      uint64_t word = 0;
      std::memcpy(&old, &then[at], std::min(sizeof(old), then.size() - at));
      std::memcpy(&word, &now[at], std::min(sizeof(word), now.size() - at));
      if (old == word) {
        continue;
      }
      if (!is_struct && mayBeTemporary(word)) {
        return compareMemory(
            old, word, old % kAlignment == word % kAlignment, node.after);
      }
      // A small struct's first byte is no padding, unless it has no field.
      const bool is_sure = is_struct
          ? now.size() > 1 && now.size() <= sizeof(Address) &&
              then[0] != now[0] && !mayBeTemporary(word)
          : type != ParameterType::Unknown || now.size() < sizeof(Address) ||
              !mayDifferInPadding(old, word);
      if (is_sure) {
        return add(
            kOtherNumber, subject(), changeText(old, word, now.size(), type));
      }
      const auto is_pointer = [](Address it) {
        return mayBeTemporary(it) || driverAllocationAt(it);
      };
      if ((then_.lasts(old) && (now_.lasts(word) || is_pointer(word))) ||
          (now_.lasts(word) && is_pointer(old))) {
        subject_ = str("the field at byte ", at, " of ", subject_);
        return add(
            kOtherMemory, subject(), then_.placeOf(old), now_.placeOf(word));
      }
      // Most garbage is what is left of the host's own pointers.
      const auto is_hosts = [](Address it) {
        return it >> 46U == 1 && !driverAllocationAt(it);
      };
      if (!(mayBeTemporary(old) && mayBeTemporary(word)) && !is_hosts(old) &&
          !is_hosts(word)) {
        noteGap(
            "struct-parameter",
            "whether " + subject() +
                " differs from a new capture's in more than its unused bytes",
            useHere().trace);
      }
    }
    return false;
  }

  void compareKernels() {
    std::map<std::string_view, std::pair<size_t, size_t>> launches;
    for (const Node& node : then_.record.nodes) {
      ++launches[node.kernel].first;
    }
    for (const Node& node : now_.record.nodes) {
      ++launches[node.kernel].second;
    }
    for (const auto& [kernel, counts] : launches) {
      if (!kernel.empty() && counts.first != counts.second &&
          findings_.size() < kMostDifferences) {
        ++at_;
        add(kOtherKernels,
            "the number of launches of " + nameOfLaunch(kernel),
            str(counts.first),
            str(counts.second));
      }
    }
  }

  std::string subject() const {
    return subject_ + " of " + nameOfLaunch(now_.launches[at_].name);
  }

  Use useHere() const {
    Use use;
    use.trace = then_.record.began_at;
    if (at_ < now_.launches.size()) {
      const auto& [name, node, is_op] = now_.launches[at_];
      (is_op ? use.op : use.kernel) = name;
      const Trace trace = is_op ? now_.record.ops[node->op].trace : node->trace;
      use.trace = {
          trace.python ? trace.python : use.trace.python, trace.native};
    }
    return use;
  }

  bool add(
      const Diagnosis& diagnosis,
      std::string name,
      const std::string& then,
      const std::string& now) {
    return add(
        diagnosis, std::move(name), "was " + then + " and is now " + now);
  }

  bool add(const Diagnosis& diagnosis, std::string name, std::string problem) {
    const uint64_t id = get_hash(at_, problem);
    findings_.push_back(findingAbout(
        diagnosis, id, std::move(name), std::move(problem), useHere()));
    return true;
  }

  Side then_;
  Side now_;
  const History& history_;
  // The launch and the part of it that are being compared, and when the new
  // capture had that.
  size_t at_ = 0;
  std::string subject_;
  Tick time_ = 0;
  // How far each block of the new capture lies from its like in the old one.
  std::map<Tick, Address> shifts_;
  std::vector<Finding> findings_;
};

} // namespace

std::vector<OpModes> modesOf(GraphChecker& graph) {
  return Compared::of(graph).modes;
}

int& autocastDepthToReach() {
  static thread_local int depth = 0;
  return depth;
}

void compare(GraphChecker& graph, GraphChecker& again) {
  Compared::of(graph);
  const History& history = Compared::of(again).history;
  TORCH_CHECK(
      !graph.record().has_several_threads &&
          !again.record().has_several_threads,
      "Captures cannot be compared if several threads launch into one.");
  std::vector<Finding> findings;
  if (!graph.coverage().attempt("how a new capture differs", [&] {
        findings = Comparison(graph, again, history).run();
      })) {
    graph.throwUnchecked();
  }
  if (!findings.empty()) {
    graph.handler().report(std::move(findings), graph.info(), Action::Raise);
  }
  graph.warnOfGaps();
}

} // namespace c10::cuda::liveness
