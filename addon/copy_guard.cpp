// The zero-tensor guard for a stock torch, whose kernels it has to replace.
#define AT_PER_OPERATOR_HEADERS
#include <c10/util/Exception.h>

#include <optional>

namespace {

// Silences the warning that a kernel is being replaced. That is a
// TORCH_WARN_ONCE, and WarnAlways saves its one use for a real mistake.
class QuietOverride final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  c10::WarningUtils::WarnAlways warn_always_;
  c10::WarningUtils::WarningHandlerGuard handler_guard_{this};
};

// It lasts while the registrations below are initialized.
std::optional<QuietOverride> quiet(std::in_place);

} // namespace

// NOLINTNEXTLINE(bugprone-suspicious-include)
#include <ATen/ZeroTensorCopy.cpp>

namespace at::native {
namespace {

// The twin of the hook in native::copy_.
Tensor& copy_default_(Tensor& self, const Tensor& src, bool non_blocking) {
  if (C10_UNLIKELY(src._is_zerotensor() && !copy_is_zero_fill(self, src))) {
    return native::copy_(self, materialize(src), non_blocking);
  }
  return native::copy_(self, src, non_blocking);
}

TORCH_LIBRARY_IMPL(aten, CompositeExplicitAutograd, m) {
  m.impl("copy_", TORCH_FN(copy_default_));
  quiet.reset();
}

} // namespace
} // namespace at::native
