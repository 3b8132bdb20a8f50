#pragma once

#include <ATen/cuda/liveness/record/Record.h>

// Puts what two captures were given into words.
namespace c10::cuda::liveness {

// In backquotes, and without template arguments.
std::string nameOfLaunch(std::string_view op_or_kernel);
std::string valueText(const IValue& value);
std::string layoutText(const Record& record, const Operand& tensor);

enum class ParameterType : uint8_t { Unknown, Integer, Real, Pointer, Struct };

// Only a C++ kernel's name tells them.
std::vector<ParameterType> parameterTypesOf(std::string_view kernel);

// Completes "The parameter ...". With no type known, it gives both readings.
std::string changeText(
    uint64_t then,
    uint64_t now,
    size_t size,
    ParameterType type);

bool isEverydayNumber(double real);

} // namespace c10::cuda::liveness
