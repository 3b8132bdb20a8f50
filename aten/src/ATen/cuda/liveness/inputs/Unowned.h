#pragma once

#include <ATen/cuda/liveness/Driver.h>
#include <ATen/cuda/liveness/inputs/Inputs.h>

// A kernel that is launched outside any op shows us addresses, but no storage
// whose deleter could be watched.
namespace c10::cuda::liveness {

struct FoundTensor {
  intrusive_ptr<StorageImpl> storage;
  Address data = 0;
  ScalarType dtype = ScalarType::Undefined;
  DimVector shape;
};

// Lets a layer say which tensor lies at an address. One serves one capture.
struct TensorFinder {
  virtual ~TensorFinder() = default;
  // By preference, the one that owns the memory.
  virtual std::optional<FoundTensor> at(Address /*address*/) {
    return std::nullopt;
  }
};

// Null unless a layer has set it.
using MakeTensorFinder = std::unique_ptr<TensorFinder> (*)();
TORCH_CUDA_CPP_API MakeTensorFinder& makeTensorFinder();

// The accesses to memory that no tensor is known to own. A check takes out
// those that it watches or notes in words of its own, and the rest are gaps.
struct Unowned {
  std::vector<std::pair<Index, DriverAllocation>> known_to_driver;
  // Operands of copies, in ordinary host memory.
  std::vector<Index> pageable;

  void noteGaps(const Inputs& inputs) const;
};

// Puts the access on the list, if a tensor is found that owns its memory.
TORCH_CUDA_CPP_API bool watchOwner(
    Index access,
    TensorFinder& tensors,
    Record& record,
    Inputs& inputs,
    WatchList& list);

// Does so for each of the unknown addresses that the driver knows.
Unowned watchOwners(TensorFinder& tensors, Record& record, Inputs& inputs);

} // namespace c10::cuda::liveness
