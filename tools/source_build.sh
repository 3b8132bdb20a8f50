#!/usr/bin/env bash
# Applies the series to PyTorch and builds its wheel into dist/. Run it again to resume or to take in changes.
#
#   source_build.sh DIR   your own tree, with PyTorch's normal build and whichever of its variables you set.
#                         PYTHON names the interpreter, which must have the tree's build requirements.
#   source_build.sh       Debian's 2.6.0, unoptimised, in a Debian root under SOURCE_BUILD_DIR (build/source).
#                         USE_CUDA=1 builds for CUDA.
#
# Each `--only NAME` goes to `apply`.
set -euo pipefail
source "$(dirname "$0")/common.sh"
python=${PYTHON:-python3}

lacks_to_apply() {
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    echo "$python is missing or too old. To fix: install Python 3.10 or later, or set PYTHON"
  lacks git "apt-get install git"
}

apply() {
  step "Applying the series"
  PYTHONPATH=$REPO/tools "$python" -m patch_series apply "$1" "${only[@]}"
}

own_tree() {
  local tree before version compiler=${CXX:-c++}
  stop_for "$(
    [[ -d $1 ]] || echo "$1 is not a folder"
    lacks_to_apply
    "$python" -m pip --version &>/dev/null || echo "$python has no pip. To fix: set PYTHON to the one that builds PyTorch"
    lacks "${compiler%% *}" "install a C++ compiler (apt-get install g++), or set CXX"
  )"
  tree=$(CDPATH='' cd -- "$1" && pwd)
  local record=$tree/.graph-liveness/applied.json
  before=$(cksum "$record" 2>/dev/null || true)
  apply "$tree"
  # CMake finds many sources by glob, so it has to look again for the added ones.
  [[ $before == "$(cksum "$record" 2>/dev/null)" ]] || touch -c "$tree/build/CMakeCache.txt"

  version=${PYTORCH_BUILD_VERSION:-$(LC_ALL=C tr -cd '[:graph:]' <"$tree/version.txt")}
  # PyTorch would put the number after the local tag.
  if [[ $version != *+* ]]; then
    ((${PYTORCH_BUILD_NUMBER:-1} <= 1)) || version+=.post$PYTORCH_BUILD_NUMBER
    version+=+liveness.$(sed -n 's/^__version__ = "\(.*\)"/\1/p' "$tree/torch/cuda/graph_liveness/_version.py")
    PYTORCH_BUILD_NUMBER=1
  fi
  step "Building torch $version"
  PYTORCH_BUILD_VERSION=$version PYTORCH_BUILD_NUMBER=${PYTORCH_BUILD_NUMBER:-1} \
    "$python" -m pip wheel --verbose --no-build-isolation --no-deps --wheel-dir "$REPO/dist" "$tree"
  step "The wheel is in $REPO/dist"
}

debian_tree() {
  local top flavour=cpu
  top=$(realpath -m "${SOURCE_BUILD_DIR:-$REPO/build/source}")
  case ${USE_CUDA:-0} in 1 | [Oo][Nn] | [Yy] | [Yy][Ee][Ss] | [Tt][Rr][Uu][Ee]) flavour=cuda ;; esac
  local root=$top/root tree=$top/root/build/$flavour
  stop_for "$(
    lacks_to_apply
    lacks flock "apt-get install util-linux"
    "$REPO/tools/debian.sh" check "$top/pristine" "$root" "$flavour"
  )"

  "$REPO/tools/debian.sh" fetch "$top/pristine"
  "$REPO/tools/debian.sh" root "$root" "$flavour"
  if [[ ! -e $tree ]]; then
    mkdir -p "$root/build"
    rm -rf "$tree.partial"
    cp -a "$top/pristine" "$tree.partial"
    mv "$tree.partial" "$tree"
  fi
  # Patching under a running compiler would leave objects that ninja takes for fresh.
  mkdir -p "$tree/.quick_build"
  exec 9>"$tree/.quick_build/lock"
  flock -n 9 || { step "Waiting for another build of $tree to end" && flock 9; }
  apply "$tree"
  exec 9>&-

  # `install` makes a new file, so a build of the other flavour goes on reading the old one.
  install "$REPO/tools/quick_build.sh" "$root/build/quick_build.sh"
  step "Building the $flavour wheel"
  "$REPO/tools/debian.sh" run "$root" "cd /build/$flavour && ../quick_build.sh $flavour"
  mkdir -p "$REPO/dist"
  cp -v "$tree"/dist/torch-*.whl "$REPO/dist"
  step "The wheel needs Debian trixie's libraries. To run a command among them: tools/debian.sh run '$root' COMMAND"
}

usage="usage: source_build.sh [DIR] [--only NAME]..."
only=() folders=()
while (($#)); do
  case $1 in
    --only) (($# > 1)) || die "$usage" && only+=("$1" "$2") && shift ;;
    -*) die "$usage" ;;
    *) folders+=("$1") ;;
  esac
  shift
done
case ${#folders[@]} in
  0) debian_tree ;;
  1) own_tree "${folders[0]}" ;;
  *) die "$usage" ;;
esac
