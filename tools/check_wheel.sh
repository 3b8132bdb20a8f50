#!/usr/bin/env bash
# Shows that a patched CUDA build of torch checks graphs with no add-on: on the GPU, or else on the simulated device.
#
#   PYTHON=... check_wheel.sh [TEST...]   the torch that PYTHON has, which needs Triton and cuda-bindings beside it
#   check_wheel.sh [TEST...]              the wheel of `USE_CUDA=1 ./build.sh source`, in its Debian root
#
# It runs a C++ program that uses no Python, and then the scenarios and the main suites of the core and of each layer
# that the build has. Each TEST is a further file of tests.
set -euo pipefail
source "$(dirname "$0")/common.sh"
source "$REPO/tools/addon.sh"
source "$REPO/tools/simulated_cuda.sh"

# These scenarios need CuPy, cuSPARSE, a runtime that is linked statically, or a later Triton than that of 2.6.
LEFT_OUT="cupy_owned|foreign_pool|own_scratch|pageable_host|sparse_operand|stays_fused|descriptor"
# 2.6 cannot pin memory in a capture.
LEFT_OUT+="|ok_pinned_staging_born"
# These need CUDA 13's bindings, and a graph's raw handle.
LEFT_OUT+="|the_else_branch|raw_launches"

# The root sees no GPU, and its pip knows no index.
in_debian_root() {
  local root copy tests=() file
  root=$(realpath -m "${SOURCE_BUILD_DIR:-$REPO/build/source}")/root
  copy=$root/build/check
  compgen -G "$root/build/cuda/dist/torch-*.whl" >/dev/null ||
    die "there is no wheel in $root. To fix: USE_CUDA=1 ./build.sh source"
  mkdir -p "$copy"
  cp -a "$REPO"/{pyproject.toml,cmake,test,tools} "$copy"
  for file; do
    tests+=("test/further_${#tests[@]}.py")
    cp "$file" "$copy/${tests[-1]}"
  done
  python3 -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.13 --dest "$copy/wheels" \
    triton==3.2.0 cuda-bindings==12.8.0
  "$REPO/tools/debian.sh" run "$root" "cd /build/check
    python3 -m venv --system-site-packages --without-pip venv
    venv/bin/python -m pip install --quiet --no-index --no-deps --force-reinstall ../cuda/dist/torch-*.whl wheels/*
    CC=clang-19 CXX=clang++-19 PYTHON=venv/bin/python tools/check_wheel.sh ${tests[*]}"
}

has_layer() { ask_python 'import torch; sys.exit(not hasattr(torch.cuda.graph_liveness, sys.argv[1]))' "$1"; }

check_installed() {
  local options=() suites=(debug liveness_{kernels,memory,coverage,spellings}) failed=0
  choose_environment
  ((is_patched)) || die "the torch of $python is not patched"
  need_build_tools
  need_modules pytest expecttest numpy
  need_googletest
  with_progress cmake -G Ninja -S "$REPO/test/cpp/patched_graph" -B "$build_dir/cpp" -DPython_EXECUTABLE="$python"
  with_progress cmake --build "$build_dir/cpp"
  if ((!has_gpu)); then
    use_simulated_device
    options+=(--no-values)
    # Adam asks a kernel whether a rate in a tensor is negative.
    LEFT_OUT+="|(ok|fresh)_learning_rate"
  fi
  local wanted="^(?!.*($LEFT_OUT))" scenarios=$REPO/test/scenarios
  options+=(--match "$wanted")
  score() {
    step "Scenarios: $*"
    (cd "$scenarios" && "$python" run.py "${options[@]}" "$@") || failed=1
  }
  "$build_dir/cpp/patched_graph_test" --gtest_brief=1 || failed=1
  score {mechanisms,reported,unchecked}.py
  if has_layer strict; then
    score --strict {mechanisms,reported,unchecked,stale}.py
    suites+=(liveness_{strict,guards,streams})
  fi
  if has_layer compare; then
    score --compare stale.py
    suites+=(liveness_compare)
  fi
  if has_layer results; then
    ((!has_gpu)) || score --results results.py
    suites+=(liveness_results)
  fi
  ! has_layer stepping || suites+=(liveness_stepping)
  if has_layer strict && has_layer compare && has_layer tools; then
    "$python" "$scenarios/faults.py" "$wanted" || failed=1
    suites+=(liveness_switch)
  fi
  suites=("${suites[@]/#/$REPO/test/test_cuda_graph_}")
  ! has_module xdist || set -- -n "$(($(nproc) < 8 ? $(nproc) : 8))" --dist worksteal "$@"
  "$python" -m pytest -q "${suites[@]/%/.py}" "$@" || failed=1
  return $failed
}

if [[ ${PYTHON-} ]]; then check_installed "$@"; else in_debian_root "$@"; fi
