#include <ATen/cuda/liveness/stepping/Pieces.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace c10::cuda::liveness {
namespace {

using Clock = std::chrono::steady_clock;

// A wait spins at first, since most kernels take microseconds.
constexpr std::chrono::milliseconds kSpin{1};
constexpr std::chrono::microseconds kNap{100};
constexpr std::chrono::milliseconds kAlone{250};
constexpr std::chrono::seconds kPatience{10};

void require(CUresult result) {
  if (result != CUDA_SUCCESS) {
    throw std::invalid_argument(
        str("a node that the driver cannot copy (", describe(result), ")"));
  }
}

// Adds a node like `node` to the empty graph.
void copyNode(CUgraphNode node, CUgraph graph) {
  CUgraphNodeType type{};
  require(AT_DRIVER(cuGraphNodeGetType, node, &type));
  CUgraphNode twin = nullptr;
  const CUgraphNode* const none = nullptr;
  CUcontext context = nullptr;
  require(AT_DRIVER(cuCtxGetCurrent, &context));
#define ADD_NODE(call, ...) \
  require(AT_DRIVER(call, &twin, graph, none, size_t{0}, __VA_ARGS__))
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    CUDA_KERNEL_NODE_PARAMS_v2 launch{};
    require(AT_DRIVER(cuGraphKernelNodeGetParams_v2, node, &launch));
    ADD_NODE(cuGraphAddKernelNode_v2, &launch);
    require(AT_DRIVER(cuGraphKernelNodeCopyAttributes, twin, node));
  } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    CUDA_MEMCPY3D copy{};
    require(AT_DRIVER(cuGraphMemcpyNodeGetParams, node, &copy));
    ADD_NODE(cuGraphAddMemcpyNode, &copy, context);
  } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    CUDA_MEMSET_NODE_PARAMS fill{};
    require(AT_DRIVER(cuGraphMemsetNodeGetParams, node, &fill));
    ADD_NODE(cuGraphAddMemsetNode, &fill, context);
  } else if (type == CU_GRAPH_NODE_TYPE_HOST) {
    CUDA_HOST_NODE_PARAMS call{};
    require(AT_DRIVER(cuGraphHostNodeGetParams, node, &call));
    ADD_NODE(cuGraphAddHostNode, &call);
  } else if (type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP) {
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch{};
    require(AT_DRIVER(cuGraphBatchMemOpNodeGetParams, node, &batch));
    ADD_NODE(cuGraphAddBatchMemOpNode, &batch);
  } else if (CUevent event = nullptr; type == CU_GRAPH_NODE_TYPE_WAIT_EVENT) {
    require(AT_DRIVER(cuGraphEventWaitNodeGetEvent, node, &event));
    ADD_NODE(cuGraphAddEventWaitNode, event);
  } else if (type == CU_GRAPH_NODE_TYPE_EVENT_RECORD) {
    require(AT_DRIVER(cuGraphEventRecordNodeGetEvent, node, &event));
    ADD_NODE(cuGraphAddEventRecordNode, event);
  } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
    throw std::invalid_argument("a child graph");
  } else if (type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    throw std::invalid_argument("a conditional node");
  } else if (
      type == CU_GRAPH_NODE_TYPE_MEM_ALLOC ||
      type == CU_GRAPH_NODE_TYPE_MEM_FREE) {
    throw std::invalid_argument("a node that allocates or frees memory");
  } else if (type != CU_GRAPH_NODE_TYPE_EMPTY) {
    throw std::invalid_argument(str("a node of type ", int{type}));
  }
#undef ADD_NODE
}

CUresult instantiate(CUgraph graph, CUgraphExec& executable) {
  return AT_DRIVER(cuGraphInstantiateWithFlags, &executable, graph, 0ULL);
}

} // namespace

std::string describe(CUresult result) {
  const char* text = nullptr;
  AT_DRIVER(cuGetErrorString, result, &text);
  return text != nullptr ? text : str("error ", int{result});
}

CUgraphExec makeEmptyGraph() {
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  if (AT_DRIVER(cuGraphCreate, &graph, 0U) == CUDA_SUCCESS) {
    instantiate(graph, executable);
    AT_DRIVER(cuGraphDestroy, graph);
  }
  return executable;
}

// Since it delegates, the destructor runs if it throws.
Pieces::Pieces(const Record& record) : Pieces() {
  ska::flat_hash_map<const void*, Index> positions;
  for (const void* handle : record.handles) {
    positions[handle] = endOf(pieces_);
    CUgraph& graph = pieces_.emplace_back().graph;
    require(AT_DRIVER(cuGraphCreate, &graph, 0U));
    auto* node = static_cast<CUgraphNode>(const_cast<void*>(handle));
    copyNode(node, graph);
  }
  for (const Edge& edge : record.edges) {
    const Index from = positions.at(edge.from);
    if (from >= positions.at(edge.to)) {
      throw std::invalid_argument("a node that waits for a later one");
    }
    pieces_[positions.at(edge.to)].after.push_back(from);
  }
}

Pieces::Pieces(CUgraphExec whole) : pieces_(1), whole_(whole) {}

Pieces::~Pieces() {
  dropExecutables();
  for (const Piece& piece : pieces_) {
    if (piece.graph != nullptr) {
      AT_DRIVER(cuGraphDestroy, piece.graph);
    }
  }
  for (CUstream stream : spare_streams_) {
    AT_DRIVER(cuStreamDestroy_v2, stream);
  }
}

void Pieces::dropExecutables() {
  for (CUgraphExec executable : std::exchange(executables_, {})) {
    AT_DRIVER(cuGraphExecDestroy, executable);
  }
}

void Pieces::start(CUstream stream) {
  for (Piece& piece : pieces_) {
    piece.state = State::Waiting;
    // Later it would be too late to run the graph in one piece.
    if (CUgraphExec trial = nullptr; !has_started_ && whole_ == nullptr) {
      require(instantiate(piece.graph, trial));
      AT_DRIVER(cuGraphExecDestroy, trial);
    }
  }
  has_started_ = true;
  stream_ = stream;
  running_.clear();
  reached_ = 0;
  has_given_up_ = false;
}

// An executable graph takes 100 KB of the GPU's memory, so none is kept.
void Pieces::launch(Index piece, CUstream stream) {
  pieces_[piece].state = State::Running;
  reached_ = std::max(reached_, piece + 1);
  running_.emplace_back(piece, stream);
  CUgraphExec executable = whole_;
  CUresult result = CUDA_SUCCESS;
  if (executable == nullptr) {
    result = instantiate(pieces_[piece].graph, executable);
  }
  if (result == CUDA_SUCCESS) {
    if (executable != whole_) {
      executables_.push_back(executable);
    }
    result = AT_DRIVER(cuGraphLaunch, executable, stream);
  }
  if (result != CUDA_SUCCESS) {
    throw Fault{result, piece, running_.size() > 1};
  }
}

// Only the host orders them: a stream that waits can hold up any other.
void Pieces::launchCompany() {
  const auto is_done = [&](Index it) {
    return pieces_[it].state == State::Done;
  };
  const auto is_idle = [&](CUstream stream) {
    const auto is_on_it = [&](const auto& it) { return it.second == stream; };
    return std::none_of(running_.begin(), running_.end(), is_on_it);
  };
  for (Index i = 0; i < pieces_.size(); ++i) {
    const auto& after = pieces_[i].after;
    if (pieces_[i].state != State::Waiting ||
        !std::all_of(after.begin(), after.end(), is_done)) {
      continue;
    }
    const auto idle =
        std::find_if(spare_streams_.begin(), spare_streams_.end(), is_idle);
    if (CUstream made = nullptr; idle != spare_streams_.end()) {
      launch(i, *idle);
    } else if (
        AT_DRIVER(cuStreamCreate, &made, unsigned{CU_STREAM_NON_BLOCKING}) ==
        CUDA_SUCCESS) {
      launch(i, spare_streams_.emplace_back(made));
    }
  }
}

// Returns whether there were any.
bool Pieces::dropFinished() {
  const size_t count = running_.size();
  for (auto next = running_.begin(); next != running_.end();) {
    const CUresult result = AT_DRIVER(cuStreamQuery, next->second);
    if (result == CUDA_ERROR_NOT_READY) {
      ++next;
      continue;
    }
    if (result != CUDA_SUCCESS) {
      throw Fault{result, next->first, count > 1};
    }
    if (next->first != kNone) {
      pieces_[next->first].state = State::Done;
    }
    next = running_.erase(next);
  }
  return running_.size() != count;
}

void Pieces::wait() {
  bool has_news = true;
  for (auto since = Clock::now();;) {
    if (dropFinished()) {
      since = Clock::now();
      has_news = true;
    }
    if (running_.empty()) {
      return dropExecutables();
    }
    const auto waited = Clock::now() - since;
    if (const Index oldest = running_[0].first; oldest != kNone) {
      pieces_[oldest].wants_company |= waited > kAlone;
      if (pieces_[oldest].wants_company && std::exchange(has_news, false)) {
        launchCompany();
      }
    }
    if (waited > kPatience) {
      return giveUp();
    }
    if (waited > kSpin) {
      std::this_thread::sleep_for(kNap);
    }
  }
}

void Pieces::giveUp() {
  has_given_up_ = true;
  for (const auto& [piece, stream] : running_) {
    if (CUevent end = nullptr; stream != stream_) {
      AT_DRIVER(cuEventCreate, &end, unsigned{CU_EVENT_DISABLE_TIMING});
      AT_DRIVER(cuEventRecord, end, stream);
      const CUresult result = AT_DRIVER(cuStreamWaitEvent, stream_, end, 0U);
      AT_DRIVER(cuEventDestroy_v2, end);
      if (result != CUDA_SUCCESS) {
        throw Fault{result, piece, true};
      }
    }
  }
  for (Index i = 0; i < pieces_.size(); ++i) {
    if (pieces_[i].state == State::Waiting) {
      launch(i, stream_);
    }
  }
}

void Pieces::waitForStream() {
  if (!has_given_up_) {
    running_.emplace_back(kNone, stream_);
    wait();
  }
}

void Pieces::run(Index piece) {
  if (pieces_[piece].state == State::Waiting) {
    launch(piece, stream_);
    wait();
  }
}

} // namespace c10::cuda::liveness
