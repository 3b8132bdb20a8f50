#!/usr/bin/env bash
# Builds the add-on from the files of `apply --only core`, and runs the default suites and scenarios on it.
set -euo pipefail
source "$(dirname "$0")/common.sh"
source "$REPO/tools/addon.sh"
source "$REPO/tools/simulated_cuda.sh"

install_addon
need_modules pytest expecttest numpy
work=$build_dir/core_alone
rm -rf "$work/source" "$work/site"
mkdir -p "$work/source"
cd "$REPO"

step "Building the core alone"
PYTHONPATH=tools "$python" -c 'from pathlib import Path; from patch_series import series
steps = series.with_needs(series.load(Path(), "2.11.0"), ["zero-tensor-copy", "core"])
print(*(path for step in steps for path in step.adds), sep="\n")' |
  xargs -d '\n' cp -a --parents -t "$work/source" CMakeLists.txt addon benchmarks cmake torch/cuda/graphs.py
with_progress cmake -G Ninja -S "$work/source" -B "$work/build" -DPython_EXECUTABLE="$python"
with_progress cmake --build "$work/build"
with_progress cmake --install "$work/build" --prefix "$work/site"

((has_gpu)) || use_simulated_device
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import torch; assert not hasattr(torch.cuda.CUDAGraph, "check_against"), "a layer is loaded"'
# The add-on's pytest plugin belongs to a layer.
exec "$python" -m pytest -q -p no:cuda_graph_liveness "$@" test/test_cuda_graph_debug.py test/core/test_report_causes.py \
  test/test_cuda_graph_liveness_{kernels,memory,threads,coverage,spellings}.py test/scenarios
