#pragma once

#include "Machine.h"

#include <ATen/cuda/liveness/inputs/Inputs.h>
#include <c10/core/Storage.h>
#include <c10/cuda/liveness/Names.h>

namespace c10::cuda::liveness::test {

struct Tensor : Operand {
  Tensor(Address first, const Allocation& allocation)
      : Operand{first, allocation.address, allocation.size} {}

  std::vector<int64_t> shape;
  WeakStorage handle;
};

inline Tensor tensorAt(size_t unit) {
  return {at(unit), units(unit)};
}

struct Word {
  Address value = 0;
  Evidence evidence = Evidence::Parameter;
};

// A node with no name is a copy.
struct Kernel {
  std::string_view name;
  std::vector<Word> words;
  bool is_transparent = true;
};

// Writes a Record as the log and the node reader would.
struct Capture {
  explicit Capture(
      AllocationTable& all,
      PoolId pool = kPoolA,
      bool detailed = false)
      : table(all) {
    record->pool = pool;
    record->is_detailed = detailed;
    record->opened =
        table.openCapture(detailed ? std::nullopt : std::optional(pool));
  }
  C10_DISABLE_COPY_AND_ASSIGN(Capture);
  ~Capture() {
    table.closeCapture(record->opened);
  }

  Index beginOp(
      std::string_view name,
      const std::vector<Tensor>& tensors,
      OpKind kind = OpKind::Aten) {
    const Index index = endOf(record->ops);
    OpType& type = types.emplace_back(OpType{internName(name), kind});
    type.schema = FunctionSchema(std::string(name), "", {}, {});
    Op& op = record->ops.emplace_back(Op{&type, kind});
    op.began = table.now();
    op.operands.begin = endOf(record->operands);
    for (const Tensor& tensor : tensors) {
      Operand& operand = record->operands.emplace_back(tensor);
      operand.argument = &tensor - tensors.data();
      std::vector<int64_t>& numbers = record->numbers;
      operand.layout.begin = endOf(numbers);
      numbers.insert(numbers.end(), tensor.shape.begin(), tensor.shape.end());
      numbers.insert(numbers.end(), tensor.shape.size(), /*stride=*/1);
      operand.layout.end = endOf(numbers);
      const BlockPtr segment = table.segmentAt(tensor.storage);
      if (!segment || segment->pool != record->pool) {
        operand.sighting = endOf(record->sightings);
        record->sightings.push_back({tensor.handle, index});
      }
    }
    op.operands.end = endOf(record->operands);
    return index;
  }

  // The node is added and noticed now, unless the caller changes its times.
  Node& launch(const Kernel& kernel, Index op = kNone) {
    using Role = Parameter::Role;
    Node node{nullptr, kernel.name, kernel.is_transparent, op};
    node.after = node.by = table.now();
    node.parameters.begin = endOf(record->parameters);
    for (const auto& [value, evidence] : kernel.words) {
      const std::array<Address, 2> fields{value, 0};
      const size_t size =
          evidence == Evidence::Field ? sizeof(fields) : sizeof(value);
      record->parameters.push_back(
          {evidence == Evidence::CopySource ? Role::Source : Role::Argument,
           record->addBytes(fields.data(), size)});
    }
    node.parameters.end = endOf(record->parameters);
    if (op != kNone) {
      record->ops[op].has_launched = true;
    }
    return record->nodes.emplace_back(node);
  }

  // A library's kernel that is launched outside any op takes this address.
  Node& launchWith(Address address, Evidence evidence = Evidence::Parameter) {
    return launch({"k", {{address, evidence}}, false});
  }

  void passTo(std::string_view op, const Tensor& tensor) {
    launch({"k", {{tensor.data}}}, beginOp(op, {tensor}));
  }

  WatchList& finish(ArrayRef<Allocation> workspaces = {}) {
    inputs.collect(record->pool, workspaces);
    return inputs.watched;
  }

  AllocationTable& table;
  std::deque<OpType> types;
  const std::shared_ptr<Record> record = std::make_shared<Record>();
  Inputs inputs{table, record};
};

struct AtLine : PythonStack {
  explicit AtLine(int number) : line(number) {}
  std::vector<Frame> frames() const override {
    return {{"a.py", "f", line}};
  }

  int line;
};

inline WeakStorage weak(const Storage& storage) {
  return storage.getWeakStorageImpl();
}

inline Storage storageOver(DataPtr pointer, size_t size = kUnit) {
  return {Storage::use_byte_size_t(), size, std::move(pointer)};
}

inline DataPtr deviceMemory(Address address) {
  return {reinterpret_cast<void*>(address), Device(DeviceType::CUDA)};
}

} // namespace c10::cuda::liveness::test
