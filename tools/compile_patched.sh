#!/usr/bin/env bash
# Checks the patched lane without building PyTorch. PYTHON (python3) must have a CUDA build of torch 2.11.
#
# 1. Each series must apply, with no fuzz, to Debian's source, or have each line of context confirmed by its wheel.
# 2. Git must take each exported commit of 2.6.0. Its C++ files must then compile with no warning, and link.
# 3. The patched graphs.py of 2.6.0 and its CUDAGraph.cpp must pass their tests on the simulated device.
set -euo pipefail
source "$(dirname "$0")/common.sh"
python=${PYTHON:-python3}
work=$REPO/build/patched
base=$work/tree
tree=$work/stack
cxx=${CXX:-c++}
jobs=${MAX_JOBS:-$(nproc)}

patch_series() { PYTHONPATH=$REPO/tools "$python" -m patch_series "$@"; }

facts=$("$python" -W ignore "$REPO/cmake/find_torch.py")
fact() { "$python" -c 'import json, sys; print(json.loads(sys.argv[1])[sys.argv[2]])' "$facts" "$1"; }
[[ $(fact version) == 2.11.* && $(fact cuda) ]] || die "$python has torch $(fact version), not a CUDA build of 2.11"

"$REPO/tools/debian.sh" fetch "$base"
"$REPO/tools/debian.sh" headers "$work/headers"

step "Verifying the series"
patch_series apply "$base" --revert >/dev/null
patch_series verify --strict "$base" "$(fact folder)"

step "Committing and compiling the stack for 2.6.0"
rm -rf "$tree" "$work/commits" "$work/objects"
patch_series export "$base" "$work/commits" --strip-trailers >/dev/null
# Git replaces a file rather than write to it, so the two trees can share theirs.
cp -al "$base" "$tree"
# Debian's headers stand in for those that a build generates. They are a CPU build's, so this one is missing.
sed 's/@[A-Z_]*@/0/' "$tree/aten/src/ATen/cuda/CUDAConfig.h.in" >"$work/headers/ATen/cuda/CUDAConfig.h"
IFS=';' read -ra cuda_includes <<<"$(fact cuda_includes)"
python_include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
flags=(-fPIC -fvisibility=hidden -Wall -Wextra -Werror -Wno-unused-parameter -Wno-missing-field-initializers
  -Wno-unknown-pragmas -DAT_PER_OPERATOR_HEADERS -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE -DUSE_CUDA)
for folder in "$tree" "$tree/aten/src" "$tree/torch/csrc/api/include" "$work/headers" "$python_include" \
  "${cuda_includes[@]}" "$REPO/cmake/fallback"; do
  # As in PyTorch's own build, its headers may warn and those of other projects may not.
  if [[ $folder == "$tree"* ]]; then flags+=(-I "$folder"); else flags+=(-isystem "$folder"); fi
done

compile() {
  local source object compiler
  for source; do
    object=$work/objects/$source.o
    mkdir -p "$(dirname "$object")"
    if [[ $source == *.c ]]; then compiler=("${CC:-cc}"); else compiler=("$cxx" -std=c++17); fi
    # Unoptimised, g++ does not see that a TORCH_CHECK(false) of PyTorch's own never returns.
    [[ $source != */CUDACachingAllocator.cpp ]] || compiler+=(-Wno-return-type)
    printf '%q ' "${compiler[@]}" "${flags[@]}" -c "$source" -o "$object"
    echo
  done | xargs -d '\n' -n 1 -P "$jobs" bash -c
}

# The add-on is one library, so only here does a missing export macro show, or a definition that comes too late.
link() {
  local layer library missing
  : >"$work/exported"
  for layer in c10 aten torch; do
    [[ -d $work/objects/$layer ]] || continue
    library=$work/objects/$layer.so
    find "$work/objects/$layer" -name '*.o' -exec "$cxx" -shared -o "$library" {} +
    missing=$(nm -DCju "$library" | grep -e liveness -e GraphInput | grep -vxFf "$work/exported" || true)
    [[ ! $missing ]] || die "$layer needs symbols that no library below it exports:"$'\n'"$missing"
    nm -DCj --defined-only "$library" >>"$work/exported"
  done
}

cd "$tree"
unset "${!GIT_@}"
export GIT_CONFIG_GLOBAL=/dev/null GIT_{CONFIG,ATTR}_NOSYSTEM=1 GIT_{AUTHOR,COMMITTER}_{NAME=compile_patched,EMAIL=none@invalid}
git() { HOME=/dev/null XDG_CONFIG_HOME=/dev/null command git "$@"; }
git init -q --template=
sed -n 's,^--- a/,,p' "$work"/commits/*.patch | git add --force --pathspec-from-file=-
git commit -qm Base
for mail in "$work"/commits/*.patch; do
  git am -q --whitespace=error "$mail"
  mapfile -t sources < <(git diff --name-only HEAD^ -- {aten,c10,torch}/'*'.{c,cpp})
  if ((${#sources[@]})); then
    compile "${sources[@]}"
    link
  fi
  printf '%2d C++ files compile and link in %s\n' "${#sources[@]}" "${mail##*/}"
done
[[ -s $work/exported ]] || die "the series has no C++ files"
"$cxx" -std=c++17 "${flags[@]}" -fsyntax-only -DUSE_ROCM aten/src/ATen/cuda/CUDAGraphLiveness.cpp
[[ $(patch_series apply . --check) == *"up to date"* ]] || die "apply and git am give different trees"

step "Testing the patched graphs.py of 2.6.0"
PYTORCH_SOURCE="$tree" "$REPO/build.sh" test -q test/tools/test_patched_graphs.py

step "Testing the patched CUDAGraph.cpp"
"$REPO/test/cpp/patched_graph/build.sh" "$tree" "$work/test"
"$REPO/build.sh" simulate -c 'import os, sys; os.execv(sys.argv[1], sys.argv[1:])' "$work/test/patched_graph_test"
