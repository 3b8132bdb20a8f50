#include <ATen/cuda/liveness/inputs/Attribution.h>

#include <algorithm>
#include <cstring>

namespace c10::cuda::liveness {
namespace {

// Nothing is mapped in the first pages, or above 57 bits.
constexpr Address kLowestAddress = 1 << 16;
constexpr Address kAddressLimit = Address{1} << 57;

bool isOut(const Op& op, const Operand& operand) {
  const auto& schema = op.type->schema;
  return schema && operand.argument < schema->arguments().size() &&
      schema->arguments()[operand.argument].is_out();
}

// Whether a vendor's kernel leaves this argument alone. ATen's own kernels need
// no such list, since their parameters show what they touch.
bool isIgnored(const Record& record, const Op& op, const Operand& operand) {
  const auto is_zero = [&](std::string_view name, size_t element) {
    const auto position = op.type->schema->argumentIndexWithName(name);
    for (const Value& each : op.values.of(record.values)) {
      if (each.argument == position && element-- == 0) {
        return each.value.isScalar() &&
            each.value.toScalar().toComplexDouble() == 0.0;
      }
    }
    return false;
  };
  if (op.kind != OpKind::Aten) {
    return false;
  }
  if (op.type->name == "aten::convolution_backward") {
    // The input serves only the weight's gradient, and the reverse.
    return (operand.argument == 1 || operand.argument == 2) &&
        is_zero("output_mask", 2 - operand.argument);
  }
  // BLAS does not read the first tensor of addmm() and its like if beta is 0.
  return operand.argument == 0 && is_zero("beta", 0) &&
      op.type->name.find("add") != std::string_view::npos;
}

// What an op leaves unread stays unread in the ops that it calls.
bool isUnread(const Record& record, const Op& op, const Operand& operand) {
  if (operand.is_empty || isIgnored(record, op, operand)) {
    return true;
  }
  if (op.parent == kNone) {
    return false;
  }
  const Op& caller = record.ops[op.parent];
  bool is_unread = false;
  for (const Operand& other : caller.operands.of(record.operands)) {
    if (other.data == operand.data &&
        record.sizesOf(other) == record.sizesOf(operand)) {
      if (!isUnread(record, caller, other)) {
        return false;
      }
      is_unread = true;
    }
  }
  return is_unread;
}

// The nodes that one op added in a row.
class OpAttribution {
 public:
  OpAttribution(const Record& record, Index op) : record_(record) {
    if (op == kNone) {
      return;
    }
    op_ = &record.ops[op];
    for (Index i = op_->operands.begin; i < op_->operands.end; ++i) {
      const Operand& operand = record.operands[i];
      // An op can grow an empty output inside the storage that it has. Only a
      // stale slot can point at any other empty tensor.
      if (!isAten() || !operand.is_empty || isOut(*op_, operand)) {
        starts_.push_back({operand.data, i});
        first_ = std::min(first_, operand.storage);
        end_ = std::max(end_, operand.storage + operand.storage_size);
      }
    }
    // Of equal addresses startAt() picks the last, which must be one read.
    const auto rank = [&](const Start& start) {
      const Operand& operand = record.operands[start.operand];
      return std::tuple(
          !isUnread(record, *op_, operand),
          !isOverwritten(*op_, operand),
          start.operand);
    };
    std::sort(starts_.begin(), starts_.end(), [&](auto& left, auto& right) {
      return left.data != right.data ? left.data < right.data
                                     : rank(left) < rank(right);
    });
  }

  // Completes the access, and returns whether it is one.
  bool judge(Access& access, ArrayRef<Allocation> workspaces) {
    const Node& node = record_.nodes[access.node];
    const Address word = access.address;
    const bool in_struct = access.evidence == Evidence::Field;
    if (Start* start = startAt(word)) {
      const Operand& operand = record_.operands[start->operand];
      start->is_seen = true;
      access.address = operand.data;
      access.operand = start->operand;
      // Host scalars are passed by value, and can leave their address behind.
      return !in_struct || !operand.device.is_cpu() ||
          (operand.memory == MemoryKind::Pinned &&
           !record_.sizesOf(operand).empty());
    }
    const auto holds = [&](const Allocation& it) { return it.contains(word); };
    if (!node.is_transparent &&
        std::any_of(workspaces.begin(), workspaces.end(), holds)) {
      access.evidence = Evidence::Workspace;
      return true;
    }
    // Unused slots of ATen's structs hold stale pointers. Its kernels also take
    // the end of a tensor, which can be a neighbour's first byte.
    const bool is_parameter = access.evidence == Evidence::Parameter;
    if (isAten() && (in_struct || (is_parameter && startAt(word - 1)))) {
      return false;
    }
    // ATen also passes structs of eight bytes, such as a dtype with its size.
    const bool may_be_struct = in_struct ||
        (is_parameter &&
         (isAten() || (node.is_transparent && !node.kernel.empty())));
    access.may_be_numbers = may_be_struct && mayBeTwoNumbers(word);
    // A zero field is too common, and a large block can start at such an
    // address.
    return !access.may_be_numbers || static_cast<uint32_t>(word) != 0;
  }

  // The tensors that no word points at, for a node that may have reached them
  // by other means.
  void addUnseen(Index node, function_ref<bool(Access)> visit) {
    std::sort(starts_.begin(), starts_.end(), [](auto& left, auto& right) {
      return left.operand < right.operand;
    });
    for (const auto& [data, index, is_seen] : starts_) {
      const Operand& operand = record_.operands[index];
      if (!is_seen && !operand.device.is_cpu() &&
          !isUnread(record_, *op_, operand)) {
        visit({data, node, index, Evidence::Argument});
      }
    }
  }

 private:
  struct Start {
    Address data = 0;
    Index operand = kNone;
    bool is_seen = false;
  };

  bool isAten() const {
    return op_ != nullptr && op_->kind == OpKind::Aten;
  }

  // The tensor whose storage holds the address: of several, the one that starts
  // at it or last before it.
  Start* startAt(Address address) {
    if (address < first_ || address >= end_) {
      return nullptr;
    }
    Start* after =
        std::partition_point(starts_.begin(), starts_.end(), [&](auto& it) {
          return it.data <= address;
        });
    const auto holds = [&](const Start& start) {
      return record_.operands[start.operand].holds(address);
    };
    if (after != starts_.begin() && holds(after[-1])) {
      return after - 1;
    }
    return after != starts_.end() && holds(*after) ? after : nullptr;
  }

  const Record& record_;
  const Op* op_ = nullptr;
  SmallVector<Start, 4> starts_;
  // All the storages lie between these, and most words do not.
  Address first_ = kAddressLimit;
  Address end_ = 0;
};

std::optional<Evidence> evidenceOf(Parameter::Role role, size_t size) {
  switch (role) {
    case Parameter::Role::Argument:
      return size == sizeof(Address) ? Evidence::Parameter : Evidence::Field;
    case Parameter::Role::Packed:
      return Evidence::Field;
    case Parameter::Role::Source:
      return Evidence::CopySource;
    case Parameter::Role::Destination:
      return Evidence::Destination;
    default:
      return std::nullopt;
  }
}

// Visits each value among the node's parameters that could be an address.
template <typename Visit>
void forEachWord(const Record& record, const Node& node, const Visit& visit) {
  for (const auto& [role, range] : node.parameters.of(record.parameters)) {
    const ArrayRef<char> bytes = range.of(record.bytes);
    const auto evidence = evidenceOf(role, bytes.size());
    for (size_t at = 0; evidence && at + sizeof(Address) <= bytes.size();
         at += sizeof(Address)) {
      Address word = 0;
      std::memcpy(&word, &bytes[at], sizeof(word));
      if (word >= kLowestAddress && word < kAddressLimit) {
        visit(word, *evidence);
      }
    }
  }
}

} // namespace

bool isOverwritten(const Op& op, const Operand& operand) {
  const std::string_view name = op.type->name;
  return op.kind == OpKind::Aten &&
      (isOut(op, operand) ||
       (operand.argument == 0 &&
        (name == "aten::copy_" || name == "aten::fill_" ||
         name == "aten::zero_")));
}

void attribute(
    const Record& record,
    ArrayRef<Allocation> workspaces,
    function_ref<bool(Access)> visit) {
  // What an op copies to the device may be a table of pointers.
  std::vector<bool> has_uploaded(record.ops.size());
  for (Index next = 0; next < record.nodes.size();) {
    const Index op = record.nodes[next].op;
    OpAttribution attribution(record, op);
    Index suspect = kNone;
    for (; next < record.nodes.size() && record.nodes[next].op == op; ++next) {
      const Node& node = record.nodes[next];
      forEachWord(record, node, [&](Address word, Evidence evidence) {
        Access access{word, next, kNone, evidence};
        if (attribution.judge(access, workspaces) && visit(std::move(access)) &&
            evidence == Evidence::CopySource) {
          for (Index up = op; up != kNone; up = record.ops[up].parent) {
            has_uploaded[up] = true;
          }
        }
      });
      if (suspect == kNone && record.kindOf(node) != OpKind::NoOperator &&
          (!node.is_transparent ||
           (has_uploaded[op] && !node.kernel.empty()))) {
        suspect = next;
      }
    }
    if (suspect != kNone) {
      attribution.addUnseen(suspect, visit);
    }
  }
}

} // namespace c10::cuda::liveness
