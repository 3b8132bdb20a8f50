#include <c10/cuda/liveness/Mode.h>

#include <c10/util/Exception.h>
#include <c10/util/env.h>

#include <cctype>
#include <mutex>
#include <vector>

namespace c10::cuda::liveness {

constexpr const char* kVariable = "TORCH_CUDA_GRAPH_LIVENESS";

// No LeafMutex, which would make every later fork count as one after a capture.
static std::mutex override_mutex;
static std::optional<Mode> mode_override;

std::set<std::string, std::less<>>& modeWords() {
  static auto& words = *new std::set<std::string, std::less<>>();
  return words;
}

Mode parseMode(std::string_view text, std::string_view source) {
  std::vector<std::string> parts(1);
  for (const unsigned char letter : text) {
    if (letter == ',') {
      parts.emplace_back();
    } else if (std::isspace(letter) == 0) {
      parts.back().push_back(static_cast<char>(std::tolower(letter)));
    }
  }
  Mode mode{Mode::Scope::All};
  std::vector<std::string> rest;
  for (const std::string& part : parts) {
    if (modeWords().count(part) == 0 || !mode.words.insert(part).second) {
      rest.push_back(part);
    }
  }
  const auto is_among = [&](const std::set<std::string>& spellings) {
    return rest.size() == 1 && spellings.count(rest[0]) != 0;
  };
  if (mode.words.empty() && is_among({"", "default"})) {
    return {Mode::Scope::OnRequest};
  }
  if (mode.words.empty() && is_among({"0", "off", "false", "no"})) {
    return {Mode::Scope::Off};
  }
  mode.warns = is_among({"warn"});
  std::string more;
  for (const std::string& word : modeWords()) {
    more.insert(0, str(word, ", '", word, ",warn', "));
  }
  TORCH_CHECK_VALUE(
      rest.empty() || is_among({"warn", "raise", "1", "on", "true", "yes"}),
      str(source, " is '", text, "'. The valid values are 0 (or off, false, "),
      str("no), 1 (or raise, on, true, yes), warn, ", more, "and default."));
  return mode;
}

std::string toString(const Mode& mode) {
  if (mode.scope != Mode::Scope::All) {
    return mode.scope == Mode::Scope::Off ? "off" : "default";
  }
  std::vector<std::string> parts(mode.words.begin(), mode.words.end());
  if (mode.warns || parts.empty()) {
    parts.emplace_back(mode.warns ? "warn" : "raise");
  }
  return Join(",", parts);
}

void setMode(std::optional<Mode> mode) {
  const std::lock_guard lock(override_mutex);
  mode_override = std::move(mode);
}

Mode currentMode() {
  if (const std::lock_guard lock(override_mutex); mode_override) {
    return *mode_override;
  }
  return parseMode(c10::utils::get_env(kVariable).value_or(""), kVariable);
}

} // namespace c10::cuda::liveness
