// Stream capture, by the rules in the CUDA programming guide's "Creating a
// Graph Using Stream Capture" and at cudaThreadExchangeStreamCaptureMode.
#include "Stream.h"

#include <algorithm>

namespace simulated_cuda {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool isLegacy(const CUstream_st& stream) {
  return &stream == stream.context.legacy_stream;
}

void addToFrontier(Nodes& frontier, const Nodes& nodes) {
  for (CUgraphNode node : nodes) {
    if (std::find(frontier.begin(), frontier.end(), node) == frontier.end()) {
      frontier.push_back(node);
    }
  }
}

// Whether the work of every stream leads to the first stream's end.
bool isJoined(const Capture& capture) {
  if (capture.streams.size() == 1) {
    return true;
  }
  std::unordered_set<CUgraphNode> reached;
  for (Nodes next = capture.streams.front()->end.frontier; !next.empty();) {
    CUgraphNode node = next.back();
    next.pop_back();
    if (reached.insert(node).second) {
      const Nodes& earlier = node->dependencies;
      next.insert(next.end(), earlier.begin(), earlier.end());
    }
  }
  for (CUstream stream : capture.streams) {
    for (CUgraphNode node : stream->end.frontier) {
      if (reached.count(node) == 0) {
        return false;
      }
    }
  }
  return true;
}

Capture& validCaptureOf(CUstream_st& stream) {
  Capture* capture = stream.end.capture;
  require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return *capture;
}

Capture& begin(CUstream_st& stream, CUstreamCaptureMode mode) {
  static cuuint64_t last_id = 0;
  require(!isLegacy(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(stream.end.capture == nullptr, CUDA_ERROR_ILLEGAL_STATE);
  Capture& capture = *(stream.end.capture = new Capture());
  capture.id = ++last_id;
  capture.mode = mode;
  capture.streams = {&stream};
  return capture;
}

} // namespace

void refuse(Capture& capture, CUresult result) {
  capture.invalidated = true;
  throw Failure{result};
}

void refuseIfCapturing(CUstream_st& stream) {
  if (stream.end.capture != nullptr) {
    refuse(*stream.end.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
}

void refuseIfUnsafeForCaptures() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) {
    return;
  }
  bool refused = false;
  for (Capture* capture : Capture::all()) {
    if (capture->thread == std::this_thread::get_id()
            ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
            : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      refused = capture->invalidated = true;
    }
  }
  require(!refused, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void submit(CUstream_st& stream, Work work) {
  Position& end = stream.end;
  if (end.capture != nullptr) {
    CUgraph graph = validCaptureOf(stream).graph;
    end.frontier = {graph->add(std::move(work), end.frontier)};
    end.frontier[0]->edge = std::exchange(end.edge, {});
  } else if (work.run) {
    end.time = std::max(end.time, now());
    work.run(stream);
  }
}

CUresult addToGraph(
    const char* name,
    CUgraphNode* node,
    CUgraph graph,
    const Nodes& after,
    c10::function_ref<CUresult(CUstream)> issue) {
  return call(name, [&] {
    CUstream_st stream(currentContext(), CU_STREAM_NON_BLOCKING, 0);
    Capture capture;
    capture.graph = &CUgraph_st::from(graph);
    stream.end = {0, &capture, after};
    check(issue(&stream));
    *node = stream.end.frontier.at(0);
  });
}

void join(CUstream_st& stream, const Position& position) {
  Capture& capture = *position.capture;
  if (isLegacy(stream)) {
    refuse(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  if (stream.end.capture == nullptr) {
    stream.end.capture = &capture;
    capture.streams.push_back(&stream);
  } else if (stream.end.capture != &capture) {
    capture.invalidated = true;
    refuse(*stream.end.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  addToFrontier(stream.end.frontier, position.frontier);
}

} // namespace simulated_cuda

using namespace simulated_cuda;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, [&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    Capture& capture = begin(streamOf(handle), mode);
    capture.graph = new CUgraph_st();
    capture.owns_graph = true;
  });
}

CUresult cuStreamBeginCaptureToGraph(
    CUstream handle,
    CUgraph graph,
    const CUgraphNode* after,
    const CUgraphEdgeData* /*edges*/,
    size_t count,
    CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    CUstream_st& stream = streamOf(handle);
    CUgraph_st& target = CUgraph_st::from(graph);
    begin(stream, mode).graph = &target;
    stream.end.frontier.assign(after, after + count);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return call(__func__, [&] {
    setIfAsked(graph, nullptr);
    CUstream_st& origin = streamOf(handle);
    require(origin.end.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (origin.end.capture->streams.front() != &origin) {
      refuse(*origin.end.capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    }
    const std::unique_ptr<Capture> capture(origin.end.capture);
    std::unique_ptr<CUgraph_st> unfinished(
        capture->owns_graph ? capture->graph : nullptr);
    const bool joined = isJoined(*capture);
    for (CUstream stream : capture->streams) {
      stream->end = {stream->end.time};
    }
    orphanEventsOf(*capture);
    require(
        capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
            capture->thread == std::this_thread::get_id(),
        CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    setIfAsked(graph, unfinished ? unfinished.release() : capture->graph);
  });
}

CUresult cuStreamGetCaptureInfo(
    CUstream handle,
    CUstreamCaptureStatus* status,
    cuuint64_t* id,
    CUgraph* graph,
    const CUgraphNode** frontier,
    const CUgraphEdgeData** edges,
    size_t* count) {
  return call(__func__, [&] {
    const Position& end = streamOf(handle).end;
    if (end.capture == nullptr || end.capture->invalidated) {
      *status = end.capture == nullptr ? CU_STREAM_CAPTURE_STATUS_NONE
                                       : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
      return;
    }
    // All edges are plain. The array only grows, and callers may still hold it.
    static auto* plain_edges = new std::vector<CUgraphEdgeData>(64);
    if (plain_edges->size() < end.frontier.size()) {
      plain_edges = new std::vector<CUgraphEdgeData>(2 * end.frontier.size());
    }
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    setIfAsked(id, end.capture->id);
    setIfAsked(graph, end.capture->graph);
    setIfAsked(frontier, end.frontier.data());
    setIfAsked(edges, plain_edges->data());
    setIfAsked(count, end.frontier.size());
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call(__func__, [&] {
    check(cuStreamGetCaptureInfo(handle, status, {}, {}, {}, {}, {}));
  });
}

CUresult cuStreamUpdateCaptureDependencies(
    CUstream handle,
    CUgraphNode* nodes,
    const CUgraphEdgeData* edges,
    size_t count,
    unsigned flags) {
  return call(__func__, [&] {
    CUstream_st& stream = streamOf(handle);
    validCaptureOf(stream);
    const Nodes given(nodes, nodes + count);
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) {
      stream.end.frontier.clear();
    }
    addToFrontier(stream.end.frontier, given);
    stream.end.edge =
        edges != nullptr && count > 0 ? *edges : CUgraphEdgeData{};
  });
}
