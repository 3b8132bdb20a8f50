#pragma once

#include <c10/cuda/CUDAMacros.h>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace c10::cuda::liveness {

struct Mode {
  enum class Scope : uint8_t { OnRequest, Off, All };
  Scope scope = Scope::OnRequest;
  bool warns = false;
  // Each turns on the checks that a layer has registered under it.
  std::set<std::string, std::less<>> words;
};

// The words that a mode may have. Layers add theirs as they are loaded.
C10_CUDA_API std::set<std::string, std::less<>>& modeWords();

// Reads a value of TORCH_CUDA_GRAPH_LIVENESS. Throws a ValueError that names
// `source` and lists the valid values.
C10_CUDA_API Mode parseMode(std::string_view text, std::string_view source);
C10_CUDA_API std::string toString(const Mode& mode);

// Overrides the environment variable; nullopt returns to it.
C10_CUDA_API void setMode(std::optional<Mode> mode);
C10_CUDA_API Mode currentMode();

} // namespace c10::cuda::liveness
