#pragma once

#include "Device.h"
#include "Graph.h"

#include <thread>

namespace simulated_cuda {

struct Capture : Handle<Capture> {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread = std::this_thread::get_id();
  // The first is the one that it began on.
  std::vector<CUstream> streams;
  bool owns_graph = false;
  bool invalidated = false;
};

// A point in a stream's work.
struct Position {
  // When the work before it ends.
  double time = 0;
  // Set if that work is being captured.
  Capture* capture = nullptr;
  Nodes frontier;
  CUgraphEdgeData edge{};
};

// The null stream and CU_STREAM_LEGACY are the current context's.
CUstream_st& streamOf(CUstream handle);

// Runs the work, or adds it to the stream's capture.
void submit(CUstream_st& stream, Work work);

// An entry point that adds the work which `issue` gives to a stream.
CUresult addToGraph(
    const char* name,
    CUgraphNode* node,
    CUgraph graph,
    const Nodes& after,
    c10::function_ref<CUresult(CUstream)> issue);

// Makes the stream's later work follow a position in a capture.
void join(CUstream_st& stream, const Position& position);

// Each of these invalidates the captures that forbid the call, and fails it.
[[noreturn]] void refuse(Capture& capture, CUresult result);
void refuseIfCapturing(CUstream_st& stream);
// For the calls that cudaStreamCaptureMode is about, such as cudaMalloc.
void refuseIfUnsafeForCaptures();

// The capture has ended, so its events no longer stand for anything.
void orphanEventsOf(const Capture& capture);

} // namespace simulated_cuda

struct CUstream_st : simulated_cuda::Handle<CUstream_st> {
  CUstream_st(CUctx_st& owner, unsigned options, int rank)
      : context(owner), flags(options), priority(rank) {}

  CUctx_st& context;
  const unsigned flags;
  const int priority;
  simulated_cuda::Position end;
  // The program is about to wait for a kernel that counts nonzero elements.
  bool owes_a_size = false;
};
