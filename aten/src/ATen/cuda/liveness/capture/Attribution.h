#pragma once

#include <ATen/cuda/liveness/capture/Value.h>
#include <c10/cuda/liveness/WatchList.h>
#include <c10/util/ArrayRef.h>

// Decides which of the values in a graph's nodes are uses of memory.
// See Note [CUDA graph input liveness].
namespace c10::cuda::liveness {

// A value in a node that could be an address.
struct Word {
  Address value = 0;
  Evidence evidence = Evidence::Parameter;
};

// Expandable segments and cudaMallocAsync can give out addresses as low as
// 0x3'0200'0000, which is also what two 32-bit fields side by side look like.
// The low half of a pointer is mostly aligned, and neither small nor round.
constexpr bool mayBeTwoNumbers(Address value) {
  constexpr int32_t kLarge = 1 << 23;
  const auto low = static_cast<int32_t>(static_cast<uint32_t>(value));
  const int exponent = static_cast<int>((value >> 23) & 0xFF) - 127;
  const bool is_everyday_float = exponent >= -8 && exponent < 24;
  // As a float, any power of two is a multiple of kLarge too.
  return value < (uint64_t{1} << 44) &&
      (low % 16 != 0 || low / kLarge == 0 || low % kLarge == 0 ||
       is_everyday_float);
}

struct Node {
  // Interned. Empty unless the node is a kernel.
  std::string_view kernel;
  SmallVector<Word, 8> words;
  // Whether every tensor that it touches shows in `words`. We know that of
  // copies and of ATen's own kernels.
  bool transparent = true;
  const void* handle = nullptr;
  // All its parameters, if it is to stand in a transcript. The `bits` of a
  // struct is a position in `structs`.
  std::vector<Value> values;
  std::vector<std::string> structs;
};

// Adds the words of one kernel parameter, whose bytes may be unaligned.
void scanParameter(ArrayRef<std::byte> bytes, Node& node);

struct ParameterSlot {
  size_t offset = 0;
  size_t size = 0;
};

// The same for all parameters packed in one buffer. Slots that overrun the
// buffer are cut short; with no slots the buffer is read as one struct.
void scanPackedParameters(
    ArrayRef<std::byte> buffer,
    ArrayRef<ParameterSlot> slots,
    Node& node);

// A tensor that was passed to an op.
struct TensorArgument {
  Address data = 0;
  Allocation storage;
  // The allocator of the storage itself. A borrowed one may lie in any block.
  MemoryKind memory = MemoryKind::Cached;
  WeakStorage handle;
  bool owns_memory = true;
  // It is empty, or with these options the op reads only its metadata.
  bool unread = false;
  // The op writes it and does not read it.
  bool overwritten = false;
  ScalarType dtype = ScalarType::Undefined;
  DimVector shape;
};

// What was running when a node was added.
struct Launch {
  enum class Kind : uint8_t { AtenOp, OtherOp, NoOp };
  Kind kind = Kind::NoOp;
  SmallVector<TensorArgument, 3> arguments;
  // The storages of the empty tensors that were left out of `arguments`.
  SmallVector<Address, 1> idle_storages;
  // The op copied host data to the device, which may be a table of pointers.
  bool uploaded = false;

  // attribute()'s notes between calls for one op.
  struct Start {
    Address data;
    size_t position;
  };
  // Of the arguments, in order.
  SmallVector<Start, 4> starts;
  // From their storages' first byte to their last. Most words lie outside.
  Allocation span;
  bool counted_all = false;
};

struct Reference {
  Address address = 0;
  Evidence evidence = Evidence::Parameter;
  std::string_view kernel;
  // The op's tensor at that address, or null.
  const TensorArgument* argument = nullptr;
  // It is taken for a pointer only if an allocation starts there.
  bool may_be_numbers = false;
  // The handle of the node whose word it is.
  const void* node = nullptr;
};

using References = SmallVector<Reference, 8>;

bool isWorkspace(ArrayRef<Allocation> workspaces, Address address);

// The uses of memory by `nodes`, all added during `launch`.
References attribute(
    ArrayRef<Node> nodes,
    Launch& launch,
    ArrayRef<Allocation> workspaces);

} // namespace c10::cuda::liveness
