#!/usr/bin/env bash
# The one entry point: sets up, tests, packages and patches. See `./build.sh help`.
set -euo pipefail
source "$(dirname "$0")/tools/common.sh"
source "$REPO/tools/addon.sh"
source "$REPO/tools/simulated_cuda.sh"

usage() {
  cat <<EOF
usage: build.sh [COMMAND]

  (none)                   install the add-on and run a short example
  test [PYTEST_ARGS]       run the tests; paths are relative to this script
  simulate PROGRAM [ARGS]  run a Python program on the simulated CUDA device
  releases [VERSION...]    test on each torch from $PINNED_TORCH on, or on these
  wheel                    build the add-on's sdist and wheel into dist/
  bench [ARGS]             run the benchmarks
  apply DIR [OPTIONS]      apply the patch series to a PyTorch tree
  source [DIR] [--only N]  apply the series, or a part, and build a torch wheel
  export ...               write the series as commits for git am
  refresh ...              update patches/ from an edited tree

With no GPU, the example and the tests use the simulated device too.
The add-on goes beside the torch of \$PYTHON (python3). If that has none, it goes
into .venv, with torch $PINNED_TORCH. apply, export and refresh take --help.
EOF
}

misuse() {
  usage >&2
  printf '\nerror: %s\n' "$*" >&2
  exit 2
}

run_example() {
  install_addon
  if ((has_gpu)) || can_simulate; then
    ((has_gpu)) || use_simulated_device
    step "Running examples/freed_weight.py"
    "$python" "$REPO/examples/freed_weight.py"
  else
    step "No GPU is available to torch $torch_version, so no CUDA graph can be checked here"
    step "Running examples/zero_tensor_copy.py instead"
    "$python" "$REPO/examples/zero_tensor_copy.py"
    step "The graph example needs no GPU, but a CUDA 13 build of torch. To see it in an environment of its own:"
    echo "    $python -m venv /tmp/no-torch && PYTHON=/tmp/no-torch/bin/python $0" >&2
  fi
}

run_simulated() {
  install_addon
  # For programs that use PyTorch's TestCase.
  need_modules expecttest numpy
  use_simulated_device
  exec "$python" "$@"
}

run_tests() {
  install_addon
  need_modules pytest expecttest numpy wheel
  need_googletest
  if ((!has_gpu)) && can_simulate; then
    use_simulated_device
    export SIMULATED_CUDA_GPUS=${SIMULATED_CUDA_GPUS-2}
  fi
  local workers
  workers=$(nproc)
  # A selection is faster without workers.
  if ((workers > 1 && $# == 0)) && has_module xdist; then
    if ((has_gpu)); then
      set -- -n "$((workers < 14 ? workers : 14))" --dist worksteal
    else
      set -- -n "$((workers < 4 ? workers : 4))" --dist loadfile
    fi
  fi
  step "Running the tests on torch $torch_version"
  cd "$REPO"
  exec "$python" -m pytest "$@"
}

run_benchmarks() {
  install_addon
  if ((is_patched)); then
    ((has_gpu)) || die "the benchmarks of a patched torch need a GPU"
    (($# == 0)) || misuse "unexpected argument '$1'"
    exec "$python" "$REPO/benchmarks/measure_patched.py"
  fi
  need_modules matplotlib
  step "Building the benchmarks"
  cmake --build "$build_dir" --target core_benchmark >&2
  ((!has_gpu)) || cmake --build "$build_dir" --target floors >&2
  export LIVENESS_CORE_BENCHMARK=$build_dir/core_benchmark LIVENESS_FLOORS=$build_dir/libfloors.so
  step "Running the benchmarks"
  exec "$python" "$REPO/benchmarks/run.py" "$@"
}

build_wheel() {
  choose_environment
  need_build_tools
  need_modules build wheel
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  step "Building the sdist and the wheel for torch $torch_version"
  with_progress "$python" -m build --no-isolation --sdist --wheel --outdir "$scratch/dist" \
    "-Cbuild-dir=$build_dir" "$REPO"
  "$python" "$REPO/tools/pin_wheel.py" "$scratch"/dist/*.whl
  step "Trying the wheel in a fresh venv"
  try_wheel "$scratch"/dist/*.whl "$scratch/venv"
  mkdir -p "$REPO/dist"
  mv "$scratch"/dist/* "$REPO/dist"
  step "In $REPO/dist, and listed in its SHA256SUMS:"
  (cd "$REPO/dist" && sha256sum -- *.whl *.tar.gz | tee SHA256SUMS)
}

command=${1-}
(($# == 0)) || shift
case $command in
  '' | wheel) (($# == 0)) || misuse "unexpected argument '$1'" ;;&
  '') run_example ;;
  wheel) build_wheel ;;
  test) run_tests "$@" ;;
  simulate)
    (($#)) || misuse "simulate needs a Python program"
    run_simulated "$@"
    ;;
  bench) run_benchmarks "$@" ;;
  apply | export | refresh)
    need "$python" "install Python 3.10 or later, or set PYTHON"
    PYTHONPATH=$REPO/tools exec "$python" -m patch_series "$command" "$@"
    ;;
  releases) exec "$REPO/tools/releases.sh" "$@" ;;
  source) exec "$REPO/tools/source_build.sh" "$@" ;;
  help | -h | --help) usage ;;
  *) misuse "unknown command '$command'" ;;
esac
