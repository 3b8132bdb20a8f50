#!/usr/bin/env bash
# Runs the whole checker under GCC's sanitizers, on the simulated device. The environment's own add-on is left alone.
#
# usage: sanitize.sh address|thread [PYTEST_ARGS]
set -euo pipefail
source "$(dirname "$0")/common.sh"
source "$REPO/tools/addon.sh"
source "$REPO/tools/simulated_cuda.sh"
cd "$REPO"

kind=${1-}
case $kind in
  address)
    sanitizers=address,undefined runtime=libasan.so
    # The tests of other allocators start a process each, which is slow.
    suites=(test/test_cuda_graph_debug.py -k "not TestOtherAllocators"
      test/test_cuda_graph_liveness_{memory,kernels,threads,streams,strict,compare,guards,stepping}.py)
    ;;
  thread)
    sanitizers=thread runtime=libtsan.so
    suites=(test/test_cuda_graph_liveness_{threads,stress,streams}.py -k thread)
    ;;
  *) die "usage: sanitize.sh address|thread [PYTEST_ARGS]" ;;
esac
shift
(($#)) || set -- "${suites[@]}"

choose_environment
((!is_patched)) || die "this torch is patched, so it would not load the add-on"
need_build_tools
need_modules pytest expecttest numpy
folder=$build_dir/sanitize-$kind
step "Building the add-on with -fsanitize=$sanitizers"
build_dir=$folder with_progress "$python" -m pip install --verbose --no-index --no-deps --no-build-isolation \
  --upgrade --target "$folder/site" --config-settings={"build-dir=$folder",cmake.build-type=None,install.strip=false} \
  --config-settings="cmake.define.SANITIZE=$sanitizers" "$REPO"
# Both kinds may run at once, and they share its folder.
{
  flock 9
  use_simulated_device
} 9>"$build_dir/simulated_cuda.lock"

export PYTHONPATH=$folder/site:$PYTHONPATH SIMULATED_CUDA_GPUS=${SIMULATED_CUDA_GPUS-2}
# Python never frees much of what it allocates. The device's operator new calls malloc().
export ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}
export UBSAN_OPTIONS=print_stacktrace=1${UBSAN_OPTIONS:+:$UBSAN_OPTIONS}
# TSan cannot see libtorch's atomics, so it would take the last release of any shared object for a race.
export TSAN_OPTIONS=halt_on_error=1:ignore_interceptors_accesses=1${TSAN_OPTIONS:+:$TSAN_OPTIONS}
# The runtime's own dlopen() does not know the search path of its caller.
packages=$(ask_python 'from importlib.util import find_spec; print(find_spec("torch").origin)')
packages=${packages%/torch/*}
LD_LIBRARY_PATH+=$(printf ':%s' "$packages"/{torch,nvidia/*}/lib)
runtime=$(${CXX:-c++} -print-file-name=$runtime)
step "Running the tests under -fsanitize=$sanitizers"
# The runtime must be loaded first, and must find the C++ library then. With --capture=sys its report is not lost.
LD_PRELOAD=$runtime:libstdc++.so.6:$LD_PRELOAD exec "$python" -m pytest -q --capture=sys "$@"
