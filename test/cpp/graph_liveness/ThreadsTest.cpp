#include "Fixtures.h"

#include <c10/core/CPUAllocator.h>
#include <c10/cuda/liveness/DeleterHook.h>
#include <c10/cuda/liveness/Lock.h>

#include <sys/wait.h>
#include <unistd.h>

#include <thread>

namespace c10::cuda::liveness::test {
namespace {

constexpr size_t kThreads = 4;
constexpr size_t kUnitsPerThread = 100;

// Runs `work` on several threads, each with units of its own.
void inParallel(function_ref<void(size_t first_unit)> work) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (size_t i = 1; i <= kThreads; ++i) {
    threads.emplace_back(work, i * kUnitsPerThread);
  }
}

TEST(Threads, NoBlockIsLostOnItsWayOutOfRecentAllocations) {
  Machine m;
  inParallel([&](size_t first) {
    for (size_t round = 0; round < 50'000; ++round) {
      const size_t unit = first + round % kUnitsPerThread;
      m.table.allocated(units(unit));
      // A lookup drains the other threads' blocks too.
      EXPECT_TRUE(round % 3 != 0 || isAllocated(m.table, at(unit)));
      m.table.freed(at(unit));
      EXPECT_TRUE(round % 7 != 0 || !isAllocated(m.table, at(unit)));
    }
  });
}

TEST(Threads, ConcurrentCapturesGetTheirOwnVerdicts) {
  Machine m;
  const BlockPtr shared = m.allocate(0);
  inParallel([&](size_t first) {
    for (size_t round = 0; round < 2000; ++round) {
      m.table.allocated(units(first));
      Capture capture(m.table);
      capture.launchWith(at(0));
      capture.launchWith(at(first));
      WatchList& graph = capture.finish();
      EXPECT_FALSE(graph.hasNewDeaths());
      m.table.freed(at(first));
      EXPECT_TRUE(graph.hasNewDeaths());
      EXPECT_EQ(deadIn(graph), Addresses{at(first)});
    }
  });
  EXPECT_TRUE(shared->watches.empty());
}

TEST(Threads, AFreeRacesTheGraphThatWatchesIt) {
  Machine m;
  for (size_t round = 0; round < 500; ++round) {
    Storage storage(Storage::use_byte_size_t(), kUnit, GetCPUAllocator());
    const WeakStorage owner = weak(storage);
    const BlockPtr host = watchStorage(
        m.table,
        *storage.unsafeGetStorageImpl(),
        MemoryKind::Pinned,
        kDefaultPool);
    const BlockPtr device = m.allocate(0);
    Graph kept(m.table);
    std::thread freer([&] {
      m.table.freed(at(0));
      storage = {};
    });
    for (const BlockPtr& block : {device, host}) {
      Graph(m.table).add(block, {});
      kept.add(block, {}, block == host ? owner : WeakStorage());
      findingsOf(kept);
    }
    freer.join();
    EXPECT_TRUE(kept.hasNewDeaths());
    EXPECT_EQ(deadIn(kept).size(), 2);
  }
}

TEST(Threads, AForkedChildDoesNotInheritAHeldLock) {
  LeafMutex mutex;
  std::atomic<bool> done{false};
  std::thread holder([&] {
    while (!done) {
      const std::lock_guard lock(mutex);
    }
  });
  for (int round = 0; round < 50; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      _exit(inForkedChild() && mutex.try_lock() ? 0 : 1);
    }
    int status = -1;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
  done = true;
  holder.join();
  EXPECT_FALSE(inForkedChild());
}

} // namespace
} // namespace c10::cuda::liveness::test
