#pragma once

#include <ATen/cuda/liveness/inputs/Attribution.h>

namespace c10::cuda::liveness {

// Sorts the accesses of one capture into the graph's own memory, its inputs and
// addresses that the table does not know. It makes no CUDA call.
class TORCH_CUDA_CPP_API Inputs final : public UseSource {
 public:
  Inputs(AllocationTable& table, std::shared_ptr<Record> record)
      : watched(table, *this), table_(table), record_(std::move(record)) {}

  // The graph holds `pools`, so frees there are normal. It closes the table's
  // capture only when the inputs are watched, and returns its history.
  History collect(ArrayRef<PoolId> pools, ArrayRef<Allocation> workspaces);

  Use use(uint32_t access) const override;
  WeakStorage owner(uint32_t access) const override;

  // The graph's own memory is left out, unless the record is detailed.
  std::vector<Access> accesses;
  // The first access to each address that a tensor may own unknown to us.
  std::vector<Index> unknown;
  WatchList watched;

 private:
  void locate(Access& access);
  bool isTemporary(const Block& block) const;
  void sort(Index access);
  void watchMapping(const Allocation& range, Index access);
  void watchOtherPools(const History& history);

  AllocationTable& table_;
  const std::shared_ptr<Record> record_;

  // These serve only collect().
  ArrayRef<PoolId> pools_;
  std::set<std::pair<Address, bool>> unknown_seen_;
  std::map<Address, BlockPtr> found_freed_;
};

// Where the op ran, and whether that is exact. A thread that runs no Python,
// such as autograd's, gets the Python stack of the capture.
TORCH_CUDA_CPP_API Use useBy(const Record& record, Index op, Index operand);

} // namespace c10::cuda::liveness
