#include <ATen/cuda/liveness/capture/OpRole.h>

#include <c10/cuda/liveness/Lock.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>

namespace c10::cuda::liveness {
namespace {

// clang-format off
constexpr std::array kNeverLaunch{
    "_batch_norm_impl_index", "_convolution", "_reshape_alias", "_to_copy",
    "_unsafe_view", "alias", "as_strided", "chunk", "clone", "contiguous",
    "conv2d", "convolution", "expand", "flatten", "layer_norm",
    "linear", "matmul", "narrow", "permute", "relu_", "reshape", "result_type",
    "select", "slice", "split", "split_with_sizes", "squeeze", "t", "to",
    "transpose", "unbind", "unsqueeze", "view", "view_as"};
// clang-format on
constexpr std::string_view kPrefix = "aten::";

OpRole roleOf(std::string_view op) {
  if (op == "empty" || op == "empty_strided") {
    return OpRole::OnlyAllocates;
  }
  if (op == "empty_like" || op == "new_empty") {
    return OpRole::CallsAllocation;
  }
  if (op == "batch_norm" || op == "detach" || op == "dropout" ||
      op == "scaled_dot_product_attention") {
    return OpRole::MattersIfStrict;
  }
  return std::count(kNeverLaunch.begin(), kNeverLaunch.end(), op) != 0
      ? OpRole::NeverLaunches
      : OpRole::MayLaunch;
}

struct Ops : std::map<std::string, AtenOp> {};

// An operator's name stays at one address, so it is looked up by that, with no
// lock. A slot is written once, under the lock of Ops.
struct Slot {
  std::atomic<const char*> name{nullptr};
  const AtenOp* op = nullptr;
};

// Null if the name has no slot, and none is free.
Slot* slotOf(const char* name) {
  constexpr size_t kSlots = 4093;
  constexpr size_t kTries = 8;
  static std::array<Slot, kSlots + kTries> slots;
  Slot* first = &slots[reinterpret_cast<uintptr_t>(name) % kSlots];
  Slot* slot = std::find_if(first, first + kTries, [&](const Slot& each) {
    const char* held = each.name.load(std::memory_order_acquire);
    return held == name || held == nullptr;
  });
  return slot != first + kTries ? slot : nullptr;
}

} // namespace

const AtenOp* findAtenOp(const at::RecordFunction& function) noexcept try {
  const char* name = function.name();
  if (const Slot* slot = slotOf(name);
      slot != nullptr && slot->name.load(std::memory_order_acquire) == name) {
    // The ops with a role are built in. Others can go, and leave their address.
    if (slot->op->role != OpRole::MayLaunch ||
        std::strcmp(slot->op->name.c_str(), name) == 0) {
      return slot->op;
    }
  }
  if (std::strncmp(name, kPrefix.data(), kPrefix.size()) != 0) {
    return nullptr;
  }
  const AtenOp described{name, roleOf(name + kPrefix.size())};
  // A profiler range can take an op's name, but its copy does not last.
  const bool is_registered = function.operator_name().has_value();
  const Locked<Ops> ops;
  const AtenOp* op = &ops->emplace(name, described).first->second;
  if (Slot* slot = slotOf(name);
      is_registered && slot != nullptr && slot->name == nullptr) {
    slot->op = op;
    slot->name.store(name, std::memory_order_release);
  }
  return op;
} catch (const std::bad_alloc&) {
  return nullptr;
}

} // namespace c10::cuda::liveness
