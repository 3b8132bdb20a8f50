#include <ATen/cuda/liveness/capture/Transcript.h>

#include <ATen/cuda/liveness/capture/Arguments.h>
#include <ATen/cuda/liveness/capture/Numbers.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/StackStore.h>
#include <c10/util/bit_cast.h>

#include <algorithm>

namespace c10::cuda::liveness {
namespace {

constexpr int64_t kMostContents = 256;

// c10::hash_combine leaves small numbers too much alike.
size_t hashWith(size_t hash, uint64_t number) {
  const uint64_t product = (hash + number + 1) * 0x9E3779B97F4A7C15ULL;
  return product ^ (product >> 32U);
}

size_t hashOf(std::string_view text) {
  return std::hash<std::string_view>()(text);
}

// As c10::str() would give it, whose stream costs a microsecond.
std::string listText(IntArrayRef numbers) {
  std::string text = "[";
  for (const int64_t number : numbers) {
    text += text.size() == 1 ? "" : ", ";
    text += std::to_string(number);
  }
  return text + "]";
}

std::string layoutText(const TensorImpl& tensor) {
  std::string text(getDtypeNames(typeMetaToScalarType(tensor.dtype())).first);
  text += listText(tensor.sizes());
  return tensor.is_contiguous()
      ? text
      : text + " with strides " + listText(tensor.strides());
}

} // namespace

template <typename MakeText>
uint32_t Transcript::intern(size_t hash, const MakeText& make) {
  const auto key = static_cast<uint32_t>(hash);
  if (texts_.count(key) == 0) {
    texts_.emplace(key, make());
  }
  return key;
}

// A number that was staged on the host is as frozen as one passed by value.
void Transcript::addContents(
    const TensorImpl& tensor,
    uint16_t argument,
    SmallVectorImpl<Value>& out) {
  const Address storage = addressOf(*plainStorage(tensor));
  const ScalarType dtype = typeMetaToScalarType(tensor.dtype());
  // Bytes and large integers can be a table of pointers to temporaries.
  if (downloads_.count(storage) != 0 || dtype == kByte ||
      tensor.numel() > kMostContents || !tensor.is_contiguous()) {
    return;
  }
  const auto* first = static_cast<const char*>(tensor.data());
  std::string text;
  for (int64_t i = 0; i < tensor.numel(); ++i) {
    const IValue number = readNumber(dtype, first + i * tensor.itemsize());
    const bool is_large = number.isInt() && number.toInt() > UINT32_MAX;
    text += (i == 0 ? "" : ", ") + (is_large ? "*" : numberText(number));
  }
  const uint32_t key = intern(hashOf(text), [&] { return text; });
  out.push_back({Value::Type::Contents, argument, key, storage});
}

void Transcript::addTensor(
    const at::Tensor& tensor,
    uint16_t argument,
    SmallVectorImpl<Value>& out) {
  const TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  StorageImpl* storage = plainStorage(impl);
  if (storage == nullptr || impl.is_nested()) {
    const std::string_view word = tensor.defined() ? "a tensor" : "None";
    const uint32_t text = intern(hashOf(word), [&] { return word; });
    out.push_back({Value::Type::Text, argument, text});
    SmallVector<TensorArgument, 3> parts;
    appendTensor(tensor, parts);
    for (const TensorArgument& part : parts) {
      out.push_back(
          {Value::Type::Tensor, argument, text, part.storage.address});
    }
    return;
  }
  const ScalarType dtype = tensor.scalar_type();
  const IntArrayRef sizes = impl.sizes();
  // A copy reads a pinned number anew at each replay.
  if (impl.is_cpu() && sizes.empty() && !in_copy_) {
    return add(readNumber(dtype, impl.data()), argument, out);
  }
  const IntArrayRef strides = impl.strides();
  size_t hash = hashWith(1, static_cast<uint64_t>(dtype));
  for (size_t i = 0; i < sizes.size(); ++i) {
    hash = hashWith(hashWith(hash, sizes[i]), sizes[i] > 1 ? strides[i] : 0);
  }
  out.push_back(
      {Value::Type::Tensor,
       argument,
       intern(hash, [&] { return layoutText(impl); }),
       addressOf(*storage),
       impl.storage_offset() * impl.itemsize()});
  if (impl.is_cpu()) {
    addContents(impl, argument, out);
  }
}

void Transcript::addGenerator(const at::Generator& generator) {
  if (generator.defined() && generator.device().is_cuda() &&
      std::count(generators_.begin(), generators_.end(), generator) == 0) {
    generators_.push_back(generator);
  }
}

void Transcript::add(
    const IValue& input,
    uint16_t argument,
    SmallVectorImpl<Value>& out) {
  const auto add_text = [&](size_t hash, const auto& make) {
    out.push_back({Value::Type::Text, argument, intern(hash, make)});
  };
  const auto add_word = [&](std::string_view word) {
    add_text(hashOf(word), [&] { return word; });
  };
  const auto add_real = [&](double real) {
    out.push_back({Value::Type::Real, argument, 0, bit_cast<uint64_t>(real)});
  };
  if (input.isTensor()) {
    addTensor(input.toTensor(), argument, out);
  } else if (input.isInt()) {
    const auto bits = static_cast<uint64_t>(input.toInt());
    out.push_back({Value::Type::Integer, argument, 0, bits});
  } else if (input.isDouble()) {
    add_real(input.toDouble());
  } else if (input.isComplexDouble()) {
    add_real(input.toComplexDouble().real());
    add_real(input.toComplexDouble().imag());
  } else if (input.isBool()) {
    add_word(input.toBool() ? "True" : "False");
  } else if (input.isNone()) {
    add_word("None");
  } else if (input.isString()) {
    add_word(input.toStringView());
  } else if (input.isGenerator()) {
    addGenerator(input.toGenerator());
    const void* id = input.toGenerator().unsafeGetGeneratorImpl();
    add_word(c10::str("the generator at ", id));
  } else if (input.isIntList()) {
    size_t hash = 0;
    for (const IValue& item : input.toListRef()) {
      hash = hashWith(hash, item.toInt());
    }
    add_text(hash, [&] { return listText(input.toDimVector()); });
  } else if (input.isList()) {
    for (const IValue& item : input.toListRef()) {
      add(item, argument, out);
    }
  }
}

void Transcript::describe(
    std::string_view op,
    ArrayRef<const IValue> inputs,
    SmallVectorImpl<Value>& out) {
  const std::lock_guard lock(mutex_);
  in_copy_ = op == "aten::copy_";
  if (in_copy_ && inputs[0].toTensor().is_cpu() &&
      inputs[1].toTensor().is_cuda()) {
    if (StorageImpl* host =
            plainStorage(*inputs[0].toTensor().unsafeGetTensorImpl())) {
      downloads_.insert(addressOf(*host));
    }
  }
  for (size_t position = 0; position < inputs.size(); ++position) {
    add(inputs[position], static_cast<uint16_t>(position), out);
  }
}

void Transcript::append(
    Launched launch,
    Tick blocks_born_by,
    const Trace& trace) {
  launch.values = static_cast<uint32_t>(values_.size() - launch.first_value);
  launches_.push_back(launch);
  if (!is_detailed_) {
    return;
  }
  traces_.push_back(trace);
  for (const Value& value : valuesOf(launch)) {
    BlockPtr block =
        AllocationTable::global().locate(value.bits, blocks_born_by).block;
    const bool is_sure = block && block->memory != MemoryKind::Segment &&
        block->born <= blocks_born_by;
    blocks_.push_back(is_sure ? std::move(block) : nullptr);
  }
}

void Transcript::addOp(
    std::string_view name,
    ArrayRef<Value> inputs,
    ArrayRef<IValue> outputs) {
  const Trace trace = is_detailed_ ? captureTrace() : Trace();
  const std::lock_guard lock(mutex_);
  const size_t first = values_.size();
  values_.append(inputs.begin(), inputs.end());
  for (const IValue& output : outputs) {
    if (output.isTensor() && output.toTensor().is_cuda()) {
      addTensor(output.toTensor(), Value::kResult, values_);
    }
  }
  append({name, first, 0, /*is_op=*/true}, ~Tick{0}, trace);
}

void Transcript::addNode(const Node& node, Tick launched_after) {
  noteLaunchOf(node.handle);
  const std::lock_guard lock(mutex_);
  const size_t first = values_.size();
  for (Value value : node.values) {
    if (value.type == Value::Type::Struct) {
      const std::string& bytes = node.structs.at(std::exchange(value.bits, 0));
      value.text = intern(hashOf(bytes), [&] { return bytes; });
    }
    values_.push_back(value);
  }
  append(
      {node.kernel, first},
      launched_after,
      is_detailed_ ? launched_at_.at(node.handle) : Trace());
}

void Transcript::noteLaunchOf(const void* node) {
  if (is_detailed_) {
    const std::lock_guard lock(mutex_);
    if (launched_at_.count(node) == 0) {
      launched_at_.emplace(node, captureTrace());
    }
  }
}

void Transcript::finish(
    std::map<std::string_view, size_t> kernels,
    bool is_ordered) {
  const std::lock_guard lock(mutex_);
  kernels_ = std::move(kernels);
  is_ordered_ = is_ordered;
}

} // namespace c10::cuda::liveness
