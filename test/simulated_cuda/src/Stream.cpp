// Streams and events. Work takes effect as it is submitted. Only the time at
// which it would end is kept, for queries and waits.
#include "Stream.h"

#include <algorithm>

using namespace simulated_cuda;

struct CUevent_st : Handle<CUevent_st> {
  CUevent_st(CUctx_st& owner, unsigned options)
      : context(owner), flags(options) {}

  CUctx_st& context;
  const unsigned flags;
  enum class State : uint8_t { New, Recorded, Orphaned } state = State::New;
  Position position;
};

namespace {

void waitUntil(double time) {
  now() = std::max(now(), time);
}

void requireDone(double time) {
  require(time <= now(), CUDA_ERROR_NOT_READY);
}

double endOf(CUstream handle) {
  CUstream_st& stream = streamOf(handle);
  refuseIfCapturing(stream);
  refuseIfUnsafeForCaptures();
  return stream.end.time;
}

double timeOf(CUevent handle) {
  const CUevent_st& event = CUevent_st::from(handle);
  if (event.position.capture != nullptr) {
    refuse(*event.position.capture, CUDA_ERROR_CAPTURED_EVENT);
  }
  require(event.state != CUevent_st::State::Orphaned, CUDA_ERROR_INVALID_VALUE);
  return event.position.time;
}

void record(CUevent handle, CUstream_st& stream) {
  CUevent_st& event = CUevent_st::from(handle);
  event.state = CUevent_st::State::Recorded;
  event.position = stream.end;
  event.position.time = std::max(stream.end.time, now());
}

void wait(CUstream_st& stream, CUevent event) {
  stream.end.time = std::max(stream.end.time, timeOf(event));
}

} // namespace

namespace simulated_cuda {

CUstream_st& streamOf(CUstream handle) {
  if (handle == CU_STREAM_PER_THREAD) {
    notModelled("the per-thread default stream");
  }
  if (handle != nullptr && handle != CU_STREAM_LEGACY) {
    return CUstream_st::from(handle);
  }
  CUctx_st& context = currentContext();
  // The legacy stream would wait for a blocking stream's captured work.
  for (Capture* capture : Capture::all()) {
    for (CUstream stream : capture->streams) {
      if (&stream->context == &context && stream->flags == CU_STREAM_DEFAULT) {
        refuse(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      }
    }
  }
  if (context.legacy_stream == nullptr) {
    context.legacy_stream = new CUstream_st(context, CU_STREAM_DEFAULT, 0);
  }
  return *context.legacy_stream;
}

void orphanEventsOf(const Capture& capture) {
  for (CUevent event : CUevent_st::all()) {
    if (event->position.capture == &capture) {
      event->state = CUevent_st::State::Orphaned;
      event->position = {};
    }
  }
}

} // namespace simulated_cuda

CUresult cuStreamCreateWithPriority(CUstream* out, unsigned flags, int rank) {
  return call(
      __func__, [&] { *out = new CUstream_st(currentContext(), flags, rank); });
}

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  return call(
      __func__, [&] { check(cuStreamCreateWithPriority(out, flags, 0)); });
}

CUresult cuStreamDestroy(CUstream handle) {
  return call(__func__, [&] {
    if (CUstream_st::from(handle).end.capture != nullptr) {
      notModelled("destroying a stream that is capturing");
    }
    delete handle;
  });
}

CUresult cuStreamGetPriority(CUstream handle, int* priority) {
  return call(__func__, [&] { *priority = streamOf(handle).priority; });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return call(__func__, [&] { *context = &streamOf(handle).context; });
}

CUresult cuStreamGetCtx_v2(
    CUstream handle,
    CUcontext* context,
    CUgreenCtx* green) {
  return call(__func__, [&] {
    *context = &streamOf(handle).context;
    setIfAsked(green, nullptr);
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return call(__func__, [&] { requireDone(endOf(handle)); });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call(__func__, [&] {
    waitUntil(endOf(handle));
    // It would go on with a tensor of the wrong size.
    if (std::exchange(streamOf(handle).owes_a_size, false)) {
      notModelled("nonzero(), since a kernel computes the size of its result");
    }
  });
}

CUresult cuCtxSynchronize() {
  return call(__func__, [&] {
    for (CUstream stream : CUstream_st::all()) {
      if (&stream->context == &currentContext()) {
        refuseIfCapturing(*stream);
        waitUntil(stream->end.time);
      }
    }
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  return call(__func__, [&] {
    CUstream_st& stream = streamOf(handle);
    const Position& position = CUevent_st::from(event).position;
    if (flags == CU_EVENT_WAIT_EXTERNAL) {
      const auto run = [event](CUstream_st& on) { wait(on, event); };
      submit(stream, {CU_GRAPH_NODE_TYPE_WAIT_EVENT, run, event});
    } else if (position.capture != nullptr) {
      join(stream, position);
    } else if (
        stream.end.capture != nullptr &&
        event->state == CUevent_st::State::Recorded) {
      refuse(*stream.end.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    } else {
      wait(stream, event);
    }
  });
}

CUresult cuEventCreate(CUevent* out, unsigned flags) {
  return call(
      __func__, [&] { *out = new CUevent_st(currentContext(), flags); });
}

CUresult cuEventDestroy(CUevent event) {
  return call(__func__, [&] { delete &CUevent_st::from(event); });
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream on, unsigned flags) {
  return call(__func__, [&] {
    CUstream_st& stream = streamOf(on);
    require(
        &CUevent_st::from(event).context == &stream.context,
        CUDA_ERROR_INVALID_HANDLE);
    if (flags == CU_EVENT_RECORD_EXTERNAL) {
      const auto run = [event](CUstream_st& at) { record(event, at); };
      submit(stream, {CU_GRAPH_NODE_TYPE_EVENT_RECORD, run, event});
    } else {
      record(event, stream);
    }
  });
}

CUresult cuEventRecord(CUevent event, CUstream on) {
  return call(__func__, [&] { check(cuEventRecordWithFlags(event, on, 0)); });
}

CUresult cuGraphAddEventRecordNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    CUevent event) {
  return addToGraph(
      __func__, node, graph, {after, after + count}, [&](auto on) {
        return cuEventRecordWithFlags(event, on, CU_EVENT_RECORD_EXTERNAL);
      });
}

CUresult cuGraphAddEventWaitNode(
    CUgraphNode* node,
    CUgraph graph,
    const CUgraphNode* after,
    size_t count,
    CUevent event) {
  return addToGraph(
      __func__, node, graph, {after, after + count}, [&](auto on) {
        return cuStreamWaitEvent(on, event, CU_EVENT_WAIT_EXTERNAL);
      });
}

CUresult cuEventQuery(CUevent event) {
  return call(__func__, [&] {
    const double time = timeOf(event);
    refuseIfUnsafeForCaptures();
    requireDone(time);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(__func__, [&] {
    const double time = timeOf(event);
    refuseIfUnsafeForCaptures();
    waitUntil(time);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call(__func__, [&] {
    for (CUevent event : {start, end}) {
      requireDone(timeOf(event));
      require(
          event->state == CUevent_st::State::Recorded &&
              (event->flags & CU_EVENT_DISABLE_TIMING) == 0,
          CUDA_ERROR_INVALID_HANDLE);
    }
    *milliseconds = static_cast<float>(timeOf(end) - timeOf(start));
  });
}

// cuda.h maps the plain name to the call above. Old programs have this symbol.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* out, CUevent start, CUevent end) {
  return call(__func__, [&] { check(cuEventElapsedTime_v2(out, start, end)); });
}
