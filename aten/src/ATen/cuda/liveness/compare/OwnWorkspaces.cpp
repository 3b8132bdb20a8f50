#include <ATen/cuda/liveness/compare/Comparison.h>

#include <ATen/cuda/liveness/inputs/Workspaces.h>
#include <c10/util/ScopeExit.h>

namespace c10::cuda::liveness {

// Newer releases drop all the workspaces of a graph's stream along with it,
// though other graphs use them. So we hide those, and touch no other stream's.
void releaseWithOwnWorkspaces(
    PoolId pool,
    const void* stream,
    function_ref<void()> release) {
  const auto maps = workspaceMaps();
  using Map = decltype(maps[0]->map);
  std::array<Map, 2> hidden;
  const auto restore = make_scope_exit([&] {
    for (size_t i = 0; i < maps.size(); ++i) {
      const std::lock_guard lock(maps[i]->mutex);
      maps[i]->map.merge(hidden[i]);
      // Another thread has made one for this stream meanwhile. Graphs may use
      // either, so ours must stay too.
      if (!hidden[i].empty()) {
        new Map(std::move(hidden[i]));
      }
    }
  });
  for (size_t i = 0; i < maps.size(); ++i) {
    const std::lock_guard lock(maps[i]->mutex);
    Map& map = maps[i]->map;
    for (auto next = map.begin(); next != map.end();) {
      const auto entry = next++;
      const BlockPtr block = blockOfWorkspace(entry->second);
      if (block && block->pool == pool) {
        map.erase(entry);
      } else if (std::get<1>(entry->first) == stream) {
        hidden[i].insert(map.extract(entry));
      }
    }
  }
  release();
}

} // namespace c10::cuda::liveness
