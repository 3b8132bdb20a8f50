#pragma once

#include <c10/macros/Export.h>

// Note [Copying from a zero tensor]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A zero tensor has sizes but no memory, so a copy_ kernel that reads its
// source gets a null pointer. The rule is that dst.copy_(zero) behaves exactly
// as dst.copy_(at::zeros(...)): same values, same errors, same traced graph.
//
// A kernel at the ZeroTensor dispatch key enforces it above every backend,
// subclass and mode, where ordinary copies never go. It calls zero_() when that
// cannot be told from the copy. Otherwise it passes real zeros down, so that
// the kernel below does its own checks and none is repeated here.
//
// While __torch_dispatch__ runs, the ZeroTensor key is excluded. A zero tensor
// that first appears there is covered in two places:
// - native::copy_ makes the same choice.
// - A backend with no _efficientzerotensor kernel gets real zeros. Its CPU
//   fallback would make a CPU zero tensor and hand it to the backend's copy_.

namespace at {

class Tensor;

namespace native {

// Whether self.zero_() does all that copying real zeros would do.
TORCH_API bool copy_is_zero_fill(const Tensor& self, const Tensor& src);

} // namespace native
} // namespace at
