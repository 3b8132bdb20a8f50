#include <ATen/cuda/liveness/capture/Capture.h>

#include <ATen/cuda/liveness/capture/Arguments.h>
#include <ATen/cuda/liveness/capture/Workspaces.h>
#include <c10/cuda/liveness/Names.h>
#include <c10/cuda/liveness/Prefetch.h>
#include <c10/cuda/liveness/StackStore.h>

#include <algorithm>

namespace c10::cuda::liveness {

constexpr size_t kBatch = 64;

// An optimizer's op has thousands of references, which outgrow the caches.
static void prefetchBatch(ArrayRef<Reference> rest, WatchList& inputs) {
  SmallVector<Address, kBatch> addresses;
  for (const Reference& each : rest.slice(0, std::min(kBatch, rest.size()))) {
    addresses.push_back(each.address);
    if (each.argument != nullptr && each.argument->handle) {
      prefetch(each.argument->handle->_unsafe_get_target(), 1);
    }
  }
  inputs.expect(addresses, rest.size());
}

static bool isOutsideAten(const Op* op) {
  return op == nullptr || op->launch.kind != Launch::Kind::AtenOp;
}

Capture::Capture(
    CUDAStream origin,
    uint64_t id,
    PoolId pool,
    Trace began_at,
    std::shared_ptr<WatchList> inputs,
    std::shared_ptr<Coverage> coverage,
    std::shared_ptr<Transcript> transcript,
    bool keeps_record)
    : origin_(origin.stream()),
      device_(origin.device_index()),
      id_(id),
      pool_(std::move(pool)),
      began_at_(std::move(began_at)),
      inputs_(std::move(inputs)),
      coverage_(std::move(coverage)),
      transcript_(std::move(transcript)),
      collector_(
          AllocationTable::global(),
          *inputs_,
          pool_,
          [this] { onNewInput(); }),
      scanner_(/*keeps_edges=*/keeps_record),
      opened_(AllocationTable::global().now()),
      caught_up_(opened_) {
  succeeded(driver().cuStreamGetCtx_(origin_, &context_), "a context");
  if (keeps_record) {
    recorder_.emplace(collector_, began_at_);
  } else {
    own_pool_.emplace(AllocationTable::global(), pool_);
  }
}

void Capture::setHandler(std::weak_ptr<Handler> handler) {
  const std::lock_guard lock(mutex_);
  handler_ = std::move(handler);
}

std::shared_ptr<Handler> Capture::handler() {
  const std::lock_guard lock(mutex_);
  return handler_.lock();
}

void Capture::onNewInput() {
  if (const auto program = handler()) {
    program->onNewInput();
  }
}

bool Capture::mayIncludeThisThread() {
  const std::lock_guard lock(mutex_);
  return threads_.mayIncludeThisOne();
}

bool Capture::hasBody(const CaptureInfo& info) {
  {
    const std::lock_guard lock(mutex_);
    if (std::any_of(bodies_.begin(), bodies_.end(), [&](const Body& body) {
          return body.id == info.id;
        })) {
      return true;
    }
    if (unrelated_captures_.count(info.id) != 0 ||
        !threads_.mayIncludeThisOne()) {
      return false;
    }
  }
  return entersBody(info);
}

// Nothing once the capture has ended or failed.
std::optional<CaptureInfo> Capture::originInfo() const {
  auto info = captureInfo(origin_);
  return info && info->id == id_ ? std::move(info) : std::nullopt;
}

// The driver does not lead from a conditional node to its body. An unknown
// capture on one of our threads is a body if such a node still lacks one.
bool Capture::entersBody(const CaptureInfo& info) {
  // The node may be on any stream. If it cannot be read now, it becomes a gap.
  observeAll(nullptr);
  const std::lock_guard lock(mutex_);
  if (scanner_.conditionals() <= bodies_.size()) {
    unrelated_captures_.insert(info.id);
    return false;
  }
  bodies_.push_back({info.id, info.graph});
  return true;
}

bool Capture::canDefer(const AtenOp& op, ArrayRef<const IValue> inputs) {
  if (!own_pool_) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  // Its first run shows, with a stack, the workspace that it may use.
  return !aten_ops_seen_.insert(&op).second &&
      isAllPlainMemory(inputs, [&](Address address) {
        return own_pool_->contains(address);
      });
}

void Capture::dropOwn(References& references) {
  const std::lock_guard lock(mutex_);
  const auto is_own = [&](const Reference& reference) {
    return own_pool_ && own_pool_->contains(reference.address);
  };
  references.erase(
      std::remove_if(references.begin(), references.end(), is_own),
      references.end());
}

// Even a deferred op can reach memory that it was not passed.
void Capture::readDeferredNodes() {
  std::vector<DeferredNode> deferred;
  {
    const std::lock_guard lock(mutex_);
    deferred.swap(deferred_);
  }
  Scan scan;
  scan.skips_aten_structs = true;
  CUstream last_stream = nullptr;
  SmallVector<Allocation, 4> workspaces;
  for (const auto& [handle, stream, name] : deferred) {
    if (std::exchange(last_stream, stream) != stream) {
      workspaces = workspacesOf(stream);
    }
    scan.nodes.clear();
    scan.allocations.clear();
    bool has_words = false;
    {
      const std::lock_guard lock(mutex_);
      scanner_.readDeferred(handle, scan);
      for (Node& node : scan.nodes) {
        const auto is_harmless = [&](const Word& word) {
          if (word.evidence == Evidence::Field) {
            return !isWorkspace(workspaces, word.value);
          }
          // A pointer may lie one past the end of a tensor.
          return own_pool_ &&
              (own_pool_->contains(word.value) ||
               (word.evidence == Evidence::Parameter &&
                own_pool_->contains(word.value - 1)));
        };
        node.words.erase(
            std::remove_if(node.words.begin(), node.words.end(), is_harmless),
            node.words.end());
        has_words = has_words || !node.words.empty();
      }
    }
    if (has_words || !scan.allocations.empty()) {
      Op op;
      op.name = name;
      op.deferred = true;
      op.launch.kind = Launch::Kind::AtenOp;
      collect(scan, stream, &op, opened_);
    }
  }
}

void Capture::observe(
    CUstream stream,
    const CaptureInfo& info,
    Op* op,
    bool and_forks) {
  Scan scan;
  scan.keeps_values = isOutsideAten(op);
  Tick launched_after = 0;
  SmallVector<CUgraphNode, 2> unread;
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) {
      return;
    }
    threads_.addThisOne();
    if (op != nullptr && op->deferred) {
      for (CUgraphNode node : scanner_.defer(info.frontier)) {
        deferred_.push_back({node, stream, op->name});
        op->last_node = node;
      }
    } else if (threads_.mayOverlap()) {
      unread = scanner_.defer(info.frontier);
    } else {
      scanner_.readUpTo(info.frontier, scan);
    }
    const Tick now = AllocationTable::global().now();
    Tick& observed = last_observed_.emplace(stream, opened_).first->second;
    launched_after = std::exchange(observed, now);
    if (and_forks && recorder_ && !threads_.mayOverlap() && info.id == id_) {
      launched_after = catchUp(info.graph, scan, launched_after, now);
    }
  }
  if (!unread.empty()) {
    postpone(std::move(unread), stream, op, launched_after);
  } else if (!scan.nodes.empty() || !scan.allocations.empty()) {
    collect(scan, stream, op, launched_after);
  }
}

// Returns when the scan's nodes were last known not to exist.
Tick Capture::catchUp(CUgraph graph, Scan& scan, Tick observed, Tick now) {
  const bool was_behind = std::exchange(is_behind_, true);
  const Tick caught_up = caught_up_;
  const size_t on_this_stream = scan.nodes.size();
  if (scanner_.catchUp(graph, scan)) {
    is_behind_ = false;
    caught_up_ = now;
  }
  const bool has_forks = scan.joins || scan.nodes.size() > on_this_stream;
  return was_behind && has_forks ? caught_up : std::max(observed, caught_up);
}

void Capture::postpone(
    SmallVector<CUgraphNode, 2> nodes,
    CUstream stream,
    Op* op,
    Tick launched_after) {
  Op no_op;
  Op& source = op != nullptr ? *op : no_op;
  const bool is_copy = source.name == "aten::copy_";
  source.last_node = nodes.back();
  for (const TensorArgument& argument : source.launch.arguments) {
    source.launch.uploaded |=
        is_copy && !argument.overwritten && argument.storage.device.is_cpu();
  }
  PostponedNodes postponed{
      std::move(nodes),
      stream,
      std::nullopt,
      launched_after,
      collector_.snapshot(source.launch, is_copy),
      0};
  // Now, while the modules that were called are on the stack.
  onNewInput();
  if (op != nullptr) {
    postponed.op.emplace(*op).name = internName(op->name);
  }
  if (recorder_) {
    postponed.step = recorder_->reserveStep();
  }
  const std::lock_guard lock(mutex_);
  postponed_.push_back(std::move(postponed));
}

void Capture::readPostponedNodes() {
  std::vector<PostponedNodes> postponed;
  {
    const std::lock_guard lock(mutex_);
    postponed.swap(postponed_);
  }
  for (PostponedNodes& each : postponed) {
    Scan scan;
    {
      const std::lock_guard lock(mutex_);
      for (CUgraphNode node : each.nodes) {
        scanner_.readDeferred(node, scan);
      }
    }
    Op* op = each.op ? &*each.op : nullptr;
    collect(scan, each.stream, op, each.launched_after, &each);
  }
}

void Capture::observeOrigin() {
  if (threads_.isFirst()) {
    if (const auto info = originInfo()) {
      observe(origin_, *info, nullptr);
    }
  }
}

void Capture::observeAll(Op* op) {
  if (const std::lock_guard lock(mutex_); threads_.mayOverlap()) {
    return;
  }
  if (const auto info = originInfo()) {
    readAll(info->graph, op);
  }
}

void Capture::readToEnd() {
  if (const auto info = originInfo()) {
    readAll(info->graph, nullptr);
  }
}

void Capture::readAll(CUgraph graph, Op* op) {
  readPostponedNodes();
  readDeferredNodes();
  Scan scan;
  scan.keeps_values = isOutsideAten(op);
  Tick launched_after = 0;
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) {
      return;
    }
    scanner_.readAll(graph, scan);
    for (const Body& body : bodies_) {
      scanner_.readAll(body.graph, scan);
    }
    launched_after = last_observed_.emplace(origin_, opened_).first->second;
  }
  collect(scan, origin_, op, launched_after);
}

InputCollector::Leftovers Capture::finish(CUgraph graph) {
  if (graph != nullptr) {
    readAll(graph, nullptr);
  }
  std::vector<void*> streams;
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    for (const auto& entry : last_observed_) {
      streams.push_back(entry.first);
    }
  }
  if (scanner_.conditionals() > bodies_.size()) {
    noteGap(
        "conditional-body",
        "into a conditional node whose body ran no PyTorch op");
  }
  transcript_->finish(scanner_.launchesByKernel(), !threads_.mayOverlap());
  CallSite site("", /*exact=*/false, &began_at_);
  return collector_.finish(streams, site);
}

CaptureRecord Capture::takeRecord() {
  if (!recorder_) {
    return {};
  }
  const bool has_all_edges = scanner_.conditionals() == 0;
  return recorder_->finish(
      scanner_.nodes(), has_all_edges ? scanner_.takeEdges() : Edges());
}

void Capture::collect(
    const Scan& scan,
    CUstream stream,
    Op* op,
    Tick launched_after,
    const PostponedNodes* postponed) {
  for (const Allocation& allocation : scan.allocations) {
    collector_.allocatedByGraph(allocation);
  }
  if (scan.nodes.empty()) {
    return;
  }
  Op no_op;
  Op& source = op != nullptr ? *op : no_op;
  source.last_node = scan.nodes.back().handle;
  Launch& launch = source.launch;
  for (size_t i = 0; scan.keeps_values && i < scan.nodes.size(); ++i) {
    const Node& node = scan.nodes[i];
    transcript_->addNode(node, launched_after);
    source.added_opaque_node |= node.values.empty() || !node.structs.empty();
  }

  SmallVector<Allocation, 4> workspaces;
  if (std::any_of(scan.nodes.begin(), scan.nodes.end(), [](const Node& node) {
        return !node.transparent;
      })) {
    workspaces = workspacesOf(stream);
  }
  CallSite site(
      source.name,
      /*exact=*/op != nullptr && !op->deferred,
      &began_at_,
      postponed != nullptr ? &postponed->snapshot : nullptr);
  if (postponed == nullptr) {
    site.setPythonTrace(source.python_trace);
  }
  SmallVector<Recorder::Located, 4> uses;
  References references = attribute(scan.nodes, launch, workspaces);
  dropOwn(references);
  for (size_t i = 0; i < references.size(); ++i) {
    if (references.size() > kBatch && i % kBatch == 0) {
      prefetchBatch(ArrayRef<Reference>(references).slice(i), *inputs_);
    }
    const Reference& reference = references[i];
    const AllocationTable::Location location =
        collector_.record(reference, launch.kind, site, launched_after);
    if (reference.evidence == Evidence::CopySource &&
        (reference.argument != nullptr
             ? reference.argument->storage.device.is_cpu()
             : !location.block || location.block->device.is_cpu())) {
      launch.uploaded = true;
    }
    if (recorder_) {
      uses.push_back({reference, location});
    }
  }
  if (recorder_) {
    const size_t step =
        postponed != nullptr ? postponed->step : recorder_->reserveStep();
    recorder_->addNodes(source, scan.nodes, uses, site, launched_after, step);
    if (postponed == nullptr && launch.kind == Launch::Kind::AtenOp) {
      source.site = std::move(site);
    }
  }
}

} // namespace c10::cuda::liveness
