#!/usr/bin/env bash
# Tests the add-on and the series on official wheels of torch, each in a venv of its own under build/releases.
#
#   releases.sh               each release from the pinned one on that patches/ has a series for
#   releases.sh VERSION...    just these, such as 2.14.0. `newest` is that of the newest series.
#
# It goes on after a failure, and keeps that release's venv for the next run.
set -euo pipefail
source "$(dirname "$0")/common.sh"
source "$REPO/tools/addon.sh"

# The suites that capture graphs, less those that mostly test PyTorch itself.
SUITES=(test/addon/test_{hand_over,replay}.py test/tools/test_patched_graphs.py test/test_cuda_graph_debug.py
  test/test_cuda_graph_liveness_{kernels,memory,strict,switch,slots,compare,guards,streams,spellings,coverage}.py
  test/test_cuda_graph_liveness_{threads,process,programs,observation,put_back,stepping}.py
  test/scenarios/test_scenarios.py::TestScenarios::test_{scores_mode_default_caught_31,programs_that_could_lose_their_checking_mode_default})

check() {
  local version=$1 venv=$REPO/build/releases/$1
  step "Installing torch $version into $venv"
  # Pip would prefer a CPU build, on which the suites skip.
  "$python" -m venv "$venv" &&
    "$venv/bin/python" -m pip install --quiet --no-compile "torch==$version,!=$version+cpu" pytest-xdist &&
    PYTHONPATH=$REPO/tools "$python" -m patch_series verify --strict --base "$version" "$venv" &&
    PYTHON=$venv/bin/python "$REPO/build.sh" test -q --disable-warnings -n 2 --dist worksteal "${SUITES[@]}" &&
    rm -rf "$venv"
}

main() {
  local known versions=() version results=() status=0
  mapfile -t known < <(cd "$REPO/patches" && dirname -- */series | sort -V | sed -n "/^${PINNED_TORCH%.*}\./,\$p")
  (($#)) || set -- "${known[@]}"
  for version; do
    [[ $version != newest ]] || version=${known[-1]}
    [[ $version =~ ^[0-9]+\.[0-9]+\.[0-9]+$ && " ${known[*]}" == *" ${version%.*}."* ]] ||
      die "'$version' is neither 'newest' nor a release with a series for the add-on's torches: ${known[*]}"
    versions+=("$version")
  done
  need "$python" "install Python 3.10 or later, or set PYTHON"
  for version in "${versions[@]}"; do
    if check "$version"; then
      results+=("torch $version passed")
    else
      results+=("torch $version FAILED")
      status=1
    fi
  done
  step "Results"
  printf '%s\n' "${results[@]}"
  exit "$status"
}

main "$@"
