#pragma once

#include <ATen/cuda/liveness/record/Log.h>

namespace c10::cuda::liveness {

// Replaces the record's nodes with those of the graph, and credits each to the
// first mark that leads to it, or else to `last`. Returns what it cannot read.
std::vector<CoverageGap> readNodes(
    CUgraph graph,
    ArrayRef<Mark> marks,
    const Mark& last,
    Record& record);

} // namespace c10::cuda::liveness
