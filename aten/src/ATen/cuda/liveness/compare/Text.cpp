#include <ATen/cuda/liveness/compare/Text.h>

#include <ATen/core/Generator.h>
#include <ATen/cuda/liveness/record/Numbers.h>
#include <c10/util/Type.h>
#include <c10/util/bit_cast.h>

namespace c10::cuda::liveness {

// c10::demangle would read a kernel named "f" as the type float.
static std::string signatureOf(std::string_view kernel) {
  return kernel.substr(0, 2) == "_Z" ? demangle(std::string(kernel).c_str())
                                     : "";
}

std::string nameOfLaunch(std::string_view op_or_kernel) {
  const std::string plain = signatureOf(op_or_kernel);
  if (plain.empty()) {
    return op_or_kernel.empty() ? "a copy or fill"
                                : str('`', op_or_kernel, '`');
  }
  const size_t start = plain.rfind("void ", 0) == 0 ? 5 : 0;
  const size_t end = plain.find_first_of("<(", start + 1);
  return "`" + plain.substr(start, end - start) + "`";
}

std::string valueText(const IValue& value) {
  if (value.isGenerator()) {
    return str(
        "the generator at ", value.toGenerator().unsafeGetGeneratorImpl());
  }
  return value.isScalar() && !value.isBool() ? numberText(value) : str(value);
}

std::string layoutText(const Record& record, const Operand& tensor) {
  const IntArrayRef sizes = record.sizesOf(tensor);
  const IntArrayRef strides =
      tensor.layout.of(record.numbers).slice(sizes.size());
  bool is_contiguous = true;
  for (int64_t i = static_cast<int64_t>(sizes.size()), step = 1; i-- > 0;
       step *= sizes[i]) {
    is_contiguous &= sizes[i] <= 1 || strides[i] == step;
  }
  const std::string text = str(getDtypeNames(tensor.dtype).first, sizes);
  return is_contiguous ? text : str(text, " with strides ", strides);
}

static ParameterType typeNamed(std::string_view name) {
  static const auto& integers =
      *new std::set<std::string_view>{"bool", "char", "short", "int", "long"};
  const std::string_view word = name.substr(name.rfind(' ') + 1);
  if (word == "float" || word == "double") {
    return ParameterType::Real;
  }
  if (integers.count(word) != 0) {
    return ParameterType::Integer;
  }
  const bool is_pointer =
      name.find('*', name.find_last_of('>') + 1) != name.npos;
  return is_pointer ? ParameterType::Pointer : ParameterType::Struct;
}

std::vector<ParameterType> parameterTypesOf(std::string_view kernel) {
  const std::string signature = signatureOf(kernel);
  std::vector<ParameterType> types;
  int depth = 0;
  // From the closing parenthesis back to its partner.
  for (size_t at = signature.size(), end = at - 1; at-- > 0;) {
    const char letter = signature[at];
    depth +=
        (letter == ')' || letter == '>') - (letter == '(' || letter == '<');
    if (depth == 0 || (depth == 1 && letter == ',')) {
      types.insert(
          types.begin(),
          typeNamed(std::string_view(signature).substr(at + 1, end - at - 1)));
      end = at;
    }
    if (depth == 0) {
      break;
    }
  }
  return types;
}

bool isEverydayNumber(double real) {
  return std::abs(real) > 1e-20 && std::abs(real) < 1e20;
}

std::string changeText(
    uint64_t then,
    uint64_t now,
    size_t size,
    ParameterType type) {
  const auto real = [&](uint64_t bits) {
    return size == sizeof(float) ? bit_cast<float>(static_cast<uint32_t>(bits))
                                 : bit_cast<double>(bits);
  };
  const auto integer = [&](uint64_t bits) {
    return size == sizeof(int32_t) ? int64_t{static_cast<int32_t>(bits)}
                                   : static_cast<int64_t>(bits);
  };
  std::string as_reals =
      "was " + numberText(real(then)) + " and is now " + numberText(real(now));
  if (type == ParameterType::Real) {
    return as_reals;
  }
  if (type == ParameterType::Integer ||
      !(isEverydayNumber(real(then)) || isEverydayNumber(real(now)))) {
    return str("was ", integer(then), " and is now ", integer(now));
  }
  return isEverydayNumber(real(then)) && isEverydayNumber(real(now))
      ? str(as_reals,
            " as floats, or ",
            integer(then),
            " and ",
            integer(now),
            " as integers")
      : str("was ",
            integer(then),
            " and is now ",
            integer(now),
            " as integers, or ",
            numberText(real(then)),
            " and ",
            numberText(real(now)),
            " as floats");
}

} // namespace c10::cuda::liveness
