#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/cuda/liveness/AllocationTable.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <memory_resource>
#include <set>
#include <tuple>
#include <unordered_map>

namespace c10::cuda::liveness {

// Keeps the StorageImpl's shell, never its memory.
using WeakStorage = std::optional<weak_intrusive_ptr<StorageImpl>>;

class WatchList;

// Links one block and one graph, so that a free visits only the block's users.
struct Watch {
  WatchList* list = nullptr;
  BlockPtr block;
  // Its position in block->watches.
  size_t slot = 0;
  uint64_t order = 0;
  SmallVector<Use, 1> uses;
  // The storage that owns the block, if an op has shown it.
  WeakStorage owner;
  // Its death was reported, and replays were let past.
  bool dismissed = false;
};

// The blocks that one graph needs alive. Thread safe.
class C10_CUDA_API WatchList {
 public:
  explicit WatchList(AllocationTable& table) : table_(table) {}
  C10_DISABLE_COPY_AND_ASSIGN(WatchList);
  ~WatchList();

  void add(const BlockPtr& block, Use use, const WeakStorage& owner = {});
  // Up to `in_all` blocks are about to be added, first those at `addresses`.
  void expect(ArrayRef<Address> addresses, size_t in_all);
  // Its address, kernel and op. The names are interned.
  using UseKey = std::tuple<Address, const void*, const void*>;
  std::optional<UseKey> firstUseOf(const Block& block);

  // `unwanted` runs under the table's lock. It is not asked about the caching
  // allocator's blocks in the default pool, which are always kept.
  void dropUnusualIf(function_ref<bool(const Block&)> unwanted);
  void dropPool(PoolId pool);
  void clear();

  // In order of first use.
  std::vector<Input> inputs();
  std::optional<Input> liveInputAt(Address address);
  // With no diagnosis given, each gets that of its free.
  void appendDead(
      std::vector<Finding>& out,
      bool only_new = false,
      const Diagnosis* diagnosis = nullptr);
  // All deaths count as new, except those of the inputs with these ids.
  void setDismissed(const std::set<uint64_t>& ids);

  // The starts of the blocks born after `time`, and the addresses used in them.
  std::vector<Address> addressesBornAfter(Tick time);

  // All that a replay reads.
  bool hasNewDeaths() const {
    return new_deaths_ != 0;
  }

 private:
  friend class AllocationTable;
  using Watches = std::pmr::unordered_map<const Block*, Watch>;

  void countNewDeath(const Watch& watch, int change);
  void link(Watch& watch, const BlockPtr& block);
  Watches::node_type unlink(Watches::iterator position);
  std::vector<const Watch*> byFirstUse(
      function_ref<bool(const Watch&)> wanted) const;
  std::vector<Watch> copyDead(bool only_new);
  void reviveRegrownStorages(bool only_new);

  AllocationTable& table_;
  // A list only grows while its capture lasts, and is then freed as a whole.
  std::pmr::monotonic_buffer_resource memory_;
  Watches watches_{&memory_};
  uint64_t next_order_ = 0;
  // These two spare most graphs a visit to each of their blocks.
  Tick newest_ = 0;
  bool has_unusual_ = false;
  std::atomic<int> new_deaths_{0};
};

C10_CUDA_API Input describe(const Block& block, ArrayRef<Use> uses);

} // namespace c10::cuda::liveness
