#pragma once

#include <ATen/core/ivalue.h>

namespace c10::cuda::liveness {

// One element of a CPU tensor. That of an unusual dtype is read as an integer.
IValue readNumber(ScalarType dtype, const void* element);

// As short as can be read back.
std::string numberText(const IValue& number);

} // namespace c10::cuda::liveness
