#pragma once

#include <ATen/cuda/liveness/Driver.h>
#include <ATen/cuda/liveness/record/Record.h>

namespace c10::cuda::liveness {

// A graph's nodes, each as a graph of its own, in the order of their capture.
// Not thread safe.
class Pieces {
 public:
  // An error of the driver's.
  struct Fault : std::exception {
    Fault(CUresult result, Index piece, bool has_company)
        : result(result), piece(piece), has_company(has_company) {}

    CUresult result;
    // None if it came from work that the stream had before.
    Index piece;
    // Other pieces were running too.
    bool has_company;
  };

  // The record's handles must still be valid. It throws what it cannot copy, as
  // a phrase such as "a conditional node".
  explicit Pieces(const Record& record);
  // One piece, which it does not own.
  explicit Pieces(CUgraphExec whole);
  C10_DISABLE_COPY_AND_ASSIGN(Pieces);
  ~Pieces();

  // Begins a replay. It runs nothing yet.
  void start(CUstream stream);
  // For the program's own work there. Its patience is that of run().
  void waitForStream();
  // Launches the piece unless it has been, and waits for it. All earlier ones
  // must have been run. It throws a Fault.
  //
  // A kernel may wait for one that comes later. So if a piece takes long, all
  // that need not follow it run beside it. If that does not help either, the
  // rest are queued, and nothing waits for them.
  void run(Index piece);

  // The pieces before this one include all that have been launched.
  Index reached() const {
    return reached_;
  }
  bool hasGivenUp() const {
    return has_given_up_;
  }

 private:
  enum class State : uint8_t { Waiting, Running, Done };
  struct Piece {
    CUgraph graph = nullptr;
    SmallVector<Index, 1> after;
    State state = State::Waiting;
    // It has taken long before.
    bool wants_company = false;
  };

  Pieces() = default;
  void launch(Index piece, CUstream stream);
  void launchCompany();
  void dropExecutables();
  bool dropFinished();
  void wait();
  void giveUp();

  std::vector<Piece> pieces_;
  CUgraphExec whole_ = nullptr;
  // Those that may still be running.
  std::vector<CUgraphExec> executables_;
  bool has_started_ = false;
  CUstream stream_ = nullptr;
  std::vector<CUstream> spare_streams_;
  std::vector<std::pair<Index, CUstream>> running_;
  Index reached_ = 0;
  bool has_given_up_ = false;
};

// Null if the driver refuses.
CUgraphExec makeEmptyGraph();

// Such as "an illegal memory access was encountered".
std::string describe(CUresult result);

} // namespace c10::cuda::liveness
