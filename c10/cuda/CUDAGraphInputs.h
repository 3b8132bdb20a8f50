#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/cuda/CUDAMacros.h>
#include <c10/util/DimVector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// What the CUDA graph liveness checker tells its callers. The entry points are
// in ATen/cuda/CUDAGraphLiveness.h. See Note [CUDA graph input liveness].
namespace c10::cuda::liveness {

using Address = uintptr_t;

// The same type as MempoolId_t, whose header needs CUDA's.
using PoolId = std::pair<unsigned long long, unsigned long long>;
constexpr PoolId kDefaultPool{0, 0};

// For a C++ frame, `file` is the library and `line` is 0.
struct Frame {
  std::string file;
  std::string function;
  int line = 0;
};

struct PythonStack {
  virtual ~PythonStack() = default;
  // It may take the GIL.
  virtual std::vector<Frame> frames() const = 0;
};

// Where something happened. Either stack may be null.
struct Trace {
  std::shared_ptr<const PythonStack> python;
  std::shared_ptr<const std::vector<void*>> native;
};

// Both return the innermost frame first.
C10_CUDA_API std::vector<Frame> pythonFrames(const Trace& trace);
C10_CUDA_API std::vector<Frame> nativeFrames(const Trace& trace);

enum class MemoryKind : uint8_t {
  Cached, // a block of the caching allocator
  Segment, // a segment of a memory pool, or a part of one
  Async, // from the cudaMallocAsync backend
  Pluggable, // from any other device allocator
  Imported, // another library's, owned by a tensor (DLPack, from_blob)
  Pinned,
  Pageable,
  Raw, // known to the driver, and owned by no tensor
  Uncached, // from the caching allocator, with caching turned off
  None, // for a finding about a value, and not about memory
};

// Why we believe that a graph uses an address.
enum class Evidence : uint8_t {
  CopySource,
  Destination, // of a memcpy or memset node
  Parameter,
  Field, // a word inside a larger kernel parameter
  Argument, // a tensor argument of the op that added the node
  Workspace,
  PointerTable,
  Allocation, // the capture allocated it in a pool other than its own
};

C10_CUDA_API std::string_view toString(MemoryKind kind);
C10_CUDA_API std::string_view toString(Evidence evidence);

// The first time that one op and kernel used one address.
struct Use {
  // The tensor's data_ptr() where a tensor is known.
  Address address = 0;
  // Either may be empty. Both live for good; `kernel` is mangled.
  std::string_view op;
  std::string_view kernel;
  Trace trace;
  DimVector shape;
  // Undefined where no tensor is known.
  ScalarType dtype = ScalarType::Undefined;
  Evidence evidence = Evidence::Parameter;
  // False if the trace was taken near the launch, and not at it.
  bool exact_trace = true;
};

// One allocation that a graph needs alive.
struct Input {
  // Tells apart the allocations that have had one address.
  uint64_t id = 0;
  Address address = 0;
  size_t size = 0;
  Device device{DeviceType::CUDA};
  MemoryKind memory = MemoryKind::Cached;
  PoolId pool = kDefaultPool;
  bool alive = true;
  std::vector<Use> uses;
};

// What is at a dead input's address now.
struct Holder {
  enum class State : uint8_t { Unknown, Allocated, Cached, Returned };
  State state = State::Unknown;
  Address address = 0;
  size_t size = 0;
  Trace allocated_at;
};

C10_CUDA_API std::string_view toString(Holder::State state);

struct Diagnosis {
  // Stable names, for suppression rules and for searching logs.
  std::string_view kind;
  std::string_view cause;
  // Completes "The memory ...".
  std::string_view problem;
  std::string_view hint;
};

struct Finding {
  const Diagnosis* diagnosis = nullptr;
  Input input;
  // Where the damage was done: for a dead input, the free.
  Trace event;
  Holder holder;
  // For an input that no module or optimizer names. May be empty.
  std::string name;
  // Stands in for the diagnosis's, unless it is empty. For a finding about no
  // memory, either one completes the name.
  std::string problem;
};

// Something in a graph that the checker could not see.
struct CoverageGap {
  // A stable name.
  std::string_view cause;
  // Completes "It cannot see ...".
  std::string what;
  Trace trace;
};

// Tells one checked capture from the others in its process.
struct GraphInfo {
  // Counts from 1.
  uint64_t number = 0;
  Trace began_at;
  std::vector<CoverageGap> gaps;
};

} // namespace c10::cuda::liveness
