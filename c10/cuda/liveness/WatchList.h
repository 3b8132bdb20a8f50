#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/cuda/liveness/AllocationTable.h>
#include <c10/util/FunctionRef.h>

#include <deque>
#include <set>

namespace c10::cuda::liveness {

// Keeps the StorageImpl's shell, never its memory.
using WeakStorage = std::optional<weak_intrusive_ptr<StorageImpl>>;

// Describes the uses of a list's blocks. That is put off until a report needs
// it, since an optimizer's step has thousands.
struct UseSource {
  virtual ~UseSource() = default;
  virtual Use use(uint32_t index) const = 0;
  // The storage that owns the block, if this use showed it.
  virtual WeakStorage owner(uint32_t index) const = 0;
};

// Links one block and one list, so that a free visits only the block's users.
struct Watch {
  // Null once it is dropped.
  BlockPtr block;
  SmallVector<uint32_t, 2> uses;
  // Its death was reported, and replays were let past.
  bool dismissed = false;
};

// The blocks that one graph needs alive, in order of first use. Thread safe.
class C10_CUDA_API WatchList {
 public:
  // `source` must outlive the list.
  WatchList(AllocationTable& table, const UseSource& source)
      : table_(table), source_(source) {}
  C10_DISABLE_COPY_AND_ASSIGN(WatchList);
  ~WatchList() {
    clear();
  }

  void add(const BlockPtr& block, uint32_t use);
  void clear();

  std::vector<Input> inputs();
  std::optional<Input> liveInputAt(Address address);
  // With no diagnosis given, each gets that of its free.
  void appendDead(
      std::vector<Finding>& out,
      bool only_new = false,
      const Diagnosis* diagnosis = nullptr);
  // All deaths count as new, except those of the inputs with these ids.
  void setDismissed(const std::set<uint64_t>& ids);

  // An input lives again, though no op has shown that its own storage regrew.
  bool hasUnprovenRegrowth() const {
    return has_unproven_regrowth_;
  }

  // All that a replay reads.
  bool hasNewDeaths() const {
    return new_deaths_ != 0;
  }

 private:
  friend class AllocationTable;

  // These four need the table's lock.
  Watch* find(const Block& block) const;
  void countNewDeath(const Watch& watch, int change);
  void link(Watch& watch, const BlockPtr& block);
  void unlink(Watch& watch);

  std::vector<Watch> copyIf(function_ref<bool(const Watch&)> wanted);
  std::vector<Watch> copyDead(bool only_new);
  Input inputOf(const Watch& watch) const;
  WeakStorage ownerOf(const Watch& watch) const;
  BlockPtr findRegrown(const Watch& dead);
  void reviveRegrownStorages(bool only_new);

  AllocationTable& table_;
  const UseSource& source_;
  std::deque<Watch> watches_;
  std::atomic<int> new_deaths_{0};
  std::atomic<bool> has_unproven_regrowth_{false};
};

C10_CUDA_API Input describe(const Block& block, std::vector<Use> uses);

} // namespace c10::cuda::liveness
