#include <ATen/cuda/liveness/capture/Attribution.h>

#include <algorithm>
#include <cstring>
#include <tuple>

namespace c10::cuda::liveness {
namespace {

// Nothing is mapped in the first pages, or above 57 bits.
constexpr Address kLowestAddress = 1 << 16;
constexpr uint64_t kAddressLimit = uint64_t{1} << 57;

void scanWords(ArrayRef<std::byte> bytes, Evidence evidence, Node& node) {
  for (size_t at = 0; bytes.size() - at >= sizeof(Address);
       at += sizeof(Address)) {
    Address value = 0;
    std::memcpy(&value, bytes.data() + at, sizeof(value));
    if (value >= kLowestAddress && value < kAddressLimit) {
      node.words.push_back({value, evidence});
    }
  }
}

// As std::upper_bound, whose branches are mispredicted at every other step.
const Launch::Start* firstAfter(
    ArrayRef<Launch::Start> starts,
    Address address) {
  const Launch::Start* first = starts.data();
  size_t count = starts.size();
  for (; count > 1; count -= count / 2) {
    first += first[count / 2 - 1].data <= address ? count / 2 : 0;
  }
  return first + (count == 1 && first->data <= address ? 1 : 0);
}

// The argument whose storage holds the address: of several, the one that starts
// at it or last before it.
const TensorArgument* argumentAt(const Launch& launch, Address address) {
  if (!launch.span.contains(address)) {
    return nullptr;
  }
  const auto& starts = launch.starts;
  const auto* after = firstAfter(starts, address);
  const auto holder = [&](const Launch::Start& start) {
    const TensorArgument& argument = launch.arguments[start.position];
    return argument.storage.contains(address) ? &argument : nullptr;
  };
  const auto* before = after != starts.begin() ? holder(after[-1]) : nullptr;
  return before != nullptr || after == starts.end() ? before : holder(*after);
}

void sortStarts(Launch& launch) {
  const auto& arguments = launch.arguments;
  launch.starts.reserve(arguments.size());
  Address first = ~Address{0};
  Address end = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    launch.starts.push_back({arguments[i].data, i});
    first = std::min(first, arguments[i].storage.address);
    end = std::max(end, arguments[i].storage.end());
  }
  launch.span = {first, first < end ? end - first : 0};
  // Of equal addresses argumentAt picks the last, which must be one read.
  const auto rank = [&](const Launch::Start& start) {
    const TensorArgument& argument = arguments[start.position];
    return std::tuple(!argument.unread, !argument.overwritten, start.position);
  };
  std::sort(
      launch.starts.begin(), launch.starts.end(), [&](auto& left, auto& right) {
        return left.data != right.data ? left.data < right.data
                                       : rank(left) < rank(right);
      });
}

// Iterator-style kernels take such a pointer, and it can be a neighbour's first
// byte.
bool endsAnArgument(const Launch& launch, Address address) {
  return argumentAt(launch, address - 1) != nullptr;
}

// Host scalars are passed by value, and can leave their address in a struct.
bool mayBePassedByValue(const TensorArgument& argument) {
  return argument.storage.device.is_cpu() &&
      (argument.memory != MemoryKind::Pinned || argument.shape.empty());
}

std::optional<Reference> judgeWord(
    const Word& word,
    const Node& node,
    const Launch& launch,
    ArrayRef<Allocation> workspaces) {
  const bool in_struct = word.evidence == Evidence::Field;
  if (const TensorArgument* argument = argumentAt(launch, word.value)) {
    if (in_struct && mayBePassedByValue(*argument)) {
      return std::nullopt;
    }
    return Reference{argument->data, word.evidence, node.kernel, argument};
  }
  if (!node.transparent && isWorkspace(workspaces, word.value)) {
    return Reference{word.value, Evidence::Workspace, node.kernel, nullptr};
  }
  const bool in_aten_op = launch.kind == Launch::Kind::AtenOp;
  const bool is_parameter = word.evidence == Evidence::Parameter;
  // Unused slots of ATen's structs hold stale pointers.
  if (in_aten_op &&
      (in_struct || (is_parameter && endsAnArgument(launch, word.value)))) {
    return std::nullopt;
  }
  // ATen also passes structs of eight bytes, such as a dtype with its size.
  const bool may_be_struct = in_struct ||
      (is_parameter &&
       (in_aten_op || (node.transparent && !node.kernel.empty())));
  const bool in_doubt = may_be_struct && mayBeTwoNumbers(word.value);
  // A zero field is too common, and a large block can start at such an address.
  if (in_doubt && static_cast<uint32_t>(word.value) == 0) {
    return std::nullopt;
  }
  return Reference{word.value, word.evidence, node.kernel, nullptr, in_doubt};
}

// Counts the arguments that no word points at, if a node may have reached them
// by other means.
void addUnseenArguments(ArrayRef<Node> nodes, Launch& launch, References& out) {
  if (launch.kind == Launch::Kind::NoOp || launch.counted_all) {
    return;
  }
  const auto* suspect =
      std::find_if(nodes.begin(), nodes.end(), [&](const Node& node) {
        return !node.transparent || (launch.uploaded && !node.kernel.empty());
      });
  if (suspect == nodes.end()) {
    return;
  }
  launch.counted_all = true;
  SmallVector<bool, 16> seen(launch.arguments.size(), false);
  for (const Reference& reference : out) {
    if (reference.argument != nullptr) {
      seen[reference.argument - launch.arguments.data()] = true;
    }
  }
  for (size_t i = 0; i < seen.size(); ++i) {
    const TensorArgument& argument = launch.arguments[i];
    if (!seen[i] && !argument.unread && !argument.storage.device.is_cpu()) {
      out.push_back(
          {argument.data, Evidence::Argument, suspect->kernel, &argument});
    }
  }
}

} // namespace

bool isWorkspace(ArrayRef<Allocation> workspaces, Address address) {
  return std::any_of(workspaces.begin(), workspaces.end(), [&](auto& range) {
    return range.contains(address);
  });
}

void scanParameter(ArrayRef<std::byte> bytes, Node& node) {
  const bool whole = bytes.size() == sizeof(Address);
  scanWords(bytes, whole ? Evidence::Parameter : Evidence::Field, node);
}

void scanPackedParameters(
    ArrayRef<std::byte> buffer,
    ArrayRef<ParameterSlot> slots,
    Node& node) {
  if (slots.empty()) {
    scanWords(buffer, Evidence::Field, node);
  }
  for (const auto& [offset, size] : slots) {
    if (offset >= buffer.size()) {
      continue;
    }
    if (size <= buffer.size() - offset) {
      scanParameter(buffer.slice(offset, size), node);
    } else {
      scanWords(buffer.slice(offset), Evidence::Field, node);
    }
  }
}

References attribute(
    ArrayRef<Node> nodes,
    Launch& launch,
    ArrayRef<Allocation> workspaces) {
  if (launch.starts.empty()) {
    sortStarts(launch);
  }
  References references;
  for (const Node& node : nodes) {
    for (const Word& word : node.words) {
      if (const auto reference = judgeWord(word, node, launch, workspaces)) {
        references.emplace_back(*reference).node = node.handle;
      }
    }
  }
  addUnseenArguments(nodes, launch, references);
  return references;
}

} // namespace c10::cuda::liveness
