#pragma once

#include <ATen/cuda/liveness/record/Record.h>

// Decides which of the values in a graph's nodes are uses of memory.
// See Note [CUDA graph input liveness].
namespace c10::cuda::liveness {

// One node's use of one address.
struct Access {
  Address address = 0;
  Index node = kNone;
  // The op's tensor at that address, if it has one.
  Index operand = kNone;
  Evidence evidence = Evidence::Parameter;
  // It is taken for a pointer only if an allocation starts there.
  bool may_be_numbers = false;
  // Several blocks lay at the address while the node may have been added.
  bool is_ambiguous = false;
  // What lay there, or else its segment. May be null.
  BlockPtr block;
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

// The op writes the tensor and does not read it.
TORCH_CUDA_CPP_API bool isOverwritten(const Op& op, const Operand& operand);

// Visits the accesses of all nodes, in order, without their blocks. `visit`
// returns whether the address lies in host memory.
void attribute(
    const Record& record,
    ArrayRef<Allocation> workspaces,
    function_ref<bool(Access)> visit);

} // namespace c10::cuda::liveness
