#pragma once

#include <algorithm>
#include <array>
#include <string_view>

// The names of the symbols and types that tell what memory is, or how it died.
// PyTorch offers no other way to tell, and may rename them in any release.
// test_cuda_graph_liveness_spellings.py then fails.
namespace c10::cuda::liveness::spelling {

// The allocator does not say why a block is freed, but the C++ stack does.
constexpr std::array<std::string_view, 1> kResizers{"resize_bytes"};
constexpr std::array<std::string_view, 1> kWorkspaceClearers{
    "clearCublasWorkspaces"};
constexpr std::array<std::string_view, 1> kAutocastClearers{
    "autocast::clear_cache"};
constexpr std::array<std::string_view, 4> kStorageSwappers{
    "copy_tensor_metadata",
    "set_storage",
    "checkSetStorage",
    "at::_ops::set_"};

// The functions whose tensors borrow memory from a lender that mostly outlives
// them. Their deleters are lambdas, whose types carry these names.
constexpr std::array<std::string_view, 3> kBorrowers{
    "cuda_array_interface",
    "frombuffer",
    "from_numpy"};

template <size_t N>
bool mentions(
    std::string_view text,
    const std::array<std::string_view, N>& names) {
  return std::any_of(names.begin(), names.end(), [&](std::string_view name) {
    return text.find(name) != std::string_view::npos;
  });
}

} // namespace c10::cuda::liveness::spelling
