#pragma once

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/liveness/AllocationTable.h>

#include <array>
#include <shared_mutex>

// The workspaces of cuBLAS and cuBLASLt, which PyTorch caches between ops for
// each stream. They are no op's argument.
namespace c10::cuda::liveness {

inline std::array<at::cuda::WorkspaceMapWithMutex*, 2> workspaceMaps() {
  return {
      &at::cuda::cublas_handle_stream_to_workspace(),
      &at::cuda::cublaslt_handle_stream_to_workspace()};
}

// Later releases store each workspace's size beside it.
template <typename Workspace>
BlockPtr blockOfWorkspace(const Workspace& workspace) {
  if constexpr (std::is_same_v<Workspace, DataPtr>) {
    return AllocationTable::global().locate(
        reinterpret_cast<Address>(workspace.get()));
  } else {
    return blockOfWorkspace(workspace.first);
  }
}

// Each has the stream that it serves.
inline void appendWorkspaces(std::vector<Allocation>& out) {
  for (at::cuda::WorkspaceMapWithMutex* workspaces : workspaceMaps()) {
    const std::shared_lock lock(workspaces->mutex);
    for (const auto& [handle_and_stream, workspace] : workspaces->map) {
      const BlockPtr block = blockOfWorkspace(workspace);
      if (block && block->memory == MemoryKind::Cached) {
        out.emplace_back(*block).stream = std::get<1>(handle_and_stream);
      }
    }
  }
}

} // namespace c10::cuda::liveness
