#include <ATen/cuda/liveness/inputs/Unowned.h>

#include <ATen/cuda/liveness/record/Arguments.h>
#include <c10/cuda/liveness/Coverage.h>
#include <c10/cuda/liveness/DeleterHook.h>

namespace c10::cuda::liveness {

MakeTensorFinder& makeTensorFinder() {
  static MakeTensorFinder make = nullptr;
  return make;
}

void Unowned::noteGaps(const Inputs& inputs) const {
  for (const auto& [access, allocation] : known_to_driver) {
    noteGap(
        "unowned-memory",
        "frees of memory that no tensor owns",
        inputs.use(access).trace);
  }
  for (const Index access : pageable) {
    noteGap(
        "pageable-memory",
        inputs.accesses[access].operand != kNone
            ? "frees of pageable memory that a tensor only borrows"
            : "frees of pageable memory that is copied outside any op",
        inputs.use(access).trace);
  }
}

bool watchOwner(
    Index index,
    TensorFinder& tensors,
    Record& record,
    Inputs& inputs,
    WatchList& list) {
  Access& access = inputs.accesses[index];
  const auto found = tensors.at(access.address);
  if (!found) {
    return false;
  }
  StorageImpl& storage = *found->storage;
  const MemoryKind memory = allocatorOf(storage);
  access.block =
      watchStorage(AllocationTable::global(), storage, memory, kDefaultPool);
  if (!access.block) {
    return false;
  }
  // The owner stands in for the op's tensor, which at most borrows its memory.
  Operand owner =
      access.operand != kNone ? record.operands[access.operand] : Operand();
  if (access.operand == kNone && found->data == access.address) {
    owner.dtype = found->dtype;
    owner.layout.begin = endOf(record.numbers);
    record.numbers.insert(
        record.numbers.end(), found->shape.begin(), found->shape.end());
    record.numbers.resize(record.numbers.size() + found->shape.size());
    owner.layout.end = endOf(record.numbers);
  }
  owner.storage = addressOf(storage);
  owner.memory = memory;
  owner.owns_memory = true;
  owner.sighting = endOf(record.sightings);
  record.sightings.push_back(
      {weak_intrusive_ptr<StorageImpl>(found->storage), kNone});
  access.operand = endOf(record.operands);
  record.operands.push_back(owner);
  list.add(access.block, index);
  return true;
}

Unowned watchOwners(TensorFinder& tensors, Record& record, Inputs& inputs) {
  Unowned unowned;
  for (const Index index : inputs.unknown) {
    const Access& access = inputs.accesses[index];
    std::optional<DriverAllocation> allocation;
    try {
      allocation = driverAllocationAt(access.address);
    } catch (const c10::Error& error) {
      noteGap(
          kDriverError,
          str("what lies at an address (", error.msg(), ")"),
          inputs.use(index).trace);
      continue;
    }
    if (!allocation) {
      if (access.evidence == Evidence::CopySource ||
          access.evidence == Evidence::Destination) {
        unowned.pageable.push_back(index);
      } else if (
          access.operand != kNone &&
          record.operands[access.operand].device.is_cuda()) {
        noteGap(
            "unowned-memory",
            "a CUDA tensor's memory, which is unknown to the driver and may "
            "have been freed",
            inputs.use(index).trace);
      }
      continue;
    }
    const auto starts_a_tensor = [&] {
      const auto found = tensors.at(access.address);
      return found && found->data == access.address;
    };
    if ((!access.may_be_numbers || allocation->address == access.address ||
         starts_a_tensor()) &&
        !watchOwner(index, tensors, record, inputs, inputs.watched)) {
      unowned.known_to_driver.emplace_back(index, *allocation);
    }
  }
  return unowned;
}

} // namespace c10::cuda::liveness
