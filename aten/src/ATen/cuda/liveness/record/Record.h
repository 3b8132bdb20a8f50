#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/cuda/liveness/WatchList.h>

#include <array>

// What one capture ran and launched. It keeps no memory alive.
// See Note [CUDA graph input liveness].
namespace c10::cuda::liveness {

// A position in one of the Record's lists.
using Index = uint32_t;
constexpr Index kNone = ~Index{0};

template <typename T>
Index endOf(const std::vector<T>& list) {
  return static_cast<Index>(list.size());
}

struct Range {
  Index begin = 0;
  Index end = 0;

  template <typename T>
  ArrayRef<T> of(const std::vector<T>& list) const {
    return {list.data() + begin, list.data() + end};
  }
};

// Profiler ranges and autograd's nodes are no operators.
enum class OpKind : uint8_t { Aten, OtherOperator, NoOperator };

// What all calls of one overload share. It lives for good.
struct OpType {
  // Three in four ops of a model launch nothing, and are not logged. If one
  // launches after all, its nodes are found as launched outside any op.
  enum class Role : uint8_t { MayLaunch, Allocates, IdleUnlessDetailed, Idle };

  // Interned, and with no overload.
  std::string_view name;
  OpKind kind = OpKind::NoOperator;
  Role role = Role::MayLaunch;
  std::optional<FunctionSchema> schema;
};

// A tensor with memory of its own, which an op was passed or returned.
struct Operand {
  Address data = 0;
  Address storage = 0;
  size_t storage_size = 0;
  // Its sizes and then its strides, in `numbers`.
  Range layout;
  // What a small CPU tensor held, in `bytes`.
  Range contents;
  // None if it lies in the graph's own pool.
  Index sighting = kNone;
  uint16_t argument = 0;
  Device device{DeviceType::CUDA};
  ScalarType dtype = ScalarType::Undefined;
  // The allocator of the storage itself. A borrowed one may lie in any block.
  MemoryKind memory = MemoryKind::Cached;
  bool owns_memory = true;
  bool is_empty = false;

  bool holds(Address address) const {
    return address - storage < storage_size;
  }
};

// The first time that an op of some name was passed some tensor.
struct Sighting {
  WeakStorage storage;
  Index op = kNone;
};

// An argument that is no tensor, or one element of such a list.
struct Value {
  IValue value;
  uint16_t argument = 0;
  bool in_list = false;
};

struct Op {
  const OpType* type = nullptr;
  // Its type's, unless a tensor subclass may run anything in its place.
  OpKind kind = OpKind::NoOperator;
  // False if it ran beside the capture, on a stream that was not capturing.
  bool is_captured = true;
  bool has_outside_memory = false;
  // Whether it added a node itself, and not through an op that it called.
  bool has_launched = false;
  bool is_autograd_node = false;
  bool is_in_aten_op = false;
  Index parent = kNone;
  Range operands;
  Range results;
  Range values;
  Tick began = 0;
  Tick ended = 0;
  Trace trace;
};

// Something that a node was given.
struct Parameter {
  enum class Role : uint8_t {
    Argument,
    Packed,
    Source,
    Destination,
    Size,
    Fill
  };
  Role role = Role::Argument;
  Range bytes;
};

struct Node {
  // For a node of a child graph, that of the child graph.
  const void* handle = nullptr;
  // Interned and mangled. Empty unless it is a kernel.
  std::string_view kernel;
  // Whether its parameters show every tensor that it touches. We know that of
  // copies and of ATen's own kernels.
  bool is_transparent = true;
  Index op = kNone;
  // How many ops had begun when it was noticed.
  Index ops_before = 0;
  Range parameters;
  // A kernel's grid, block and shared memory.
  std::array<unsigned, 7> geometry{};
  // The node was added between these two times.
  Tick after = 0;
  Tick by = 0;
  // Where a node outside any op was first noticed.
  Trace trace;
};

// The second node waits for the first.
struct Edge {
  const void* from = nullptr;
  const void* to = nullptr;
  // False for a programmatic edge, which lets the two overlap.
  bool is_full = true;
};

struct Record {
  // If so, it has every op's Python stack, the ops that ran beside the capture,
  // and the history of the graph's own pool.
  bool is_detailed = false;
  bool has_conditional_node = false;
  bool has_backward = false;
  // Whether two threads may have launched at the same moment.
  bool has_several_threads = false;
  PoolId pool = kDefaultPool;
  Tick opened = 0;
  Trace began_at;

  // In the order of their starts.
  std::vector<Op> ops;
  std::vector<Operand> operands;
  std::vector<Sighting> sightings;
  std::vector<Value> values;
  std::vector<int64_t> numbers;
  std::vector<char> bytes;
  // Each comes after those that it waits for.
  std::vector<Node> nodes;
  std::vector<Parameter> parameters;
  std::vector<Edge> edges;
  // Those of every kind as the driver lists them, without the nodes inside
  // them.
  std::vector<const void*> handles;
  // What the graph's own allocation nodes allocate at each launch.
  std::vector<Allocation> allocations;
  // The streams that ran its ops.
  std::vector<void*> streams;

  IntArrayRef sizesOf(const Operand& operand) const {
    const IntArrayRef layout = operand.layout.of(numbers);
    return layout.slice(0, layout.size() / 2);
  }
  OpKind kindOf(const Node& node) const {
    return node.op == kNone ? OpKind::NoOperator : ops[node.op].kind;
  }
  Range addBytes(const void* first, size_t size) {
    const auto* data = static_cast<const char*>(first);
    const Index begin = endOf(bytes);
    bytes.insert(bytes.end(), data, data + size);
    return {begin, endOf(bytes)};
  }
};

} // namespace c10::cuda::liveness
