#!/usr/bin/env bash
# Debian trixie's PyTorch 2.6.0: its source, a root to build it in, and a quick unoptimised build.
#
#   debian.sh fetch DIR                unpack the source into DIR (needs no privileges)
#   debian.sh headers DIR              unpack the headers of Debian's build, the generated ones too, into DIR
#   debian.sh root ROOT cpu|cuda       make or complete a trixie root with the build's packages
#   debian.sh run ROOT COMMAND         run a shell command inside the root
#   debian.sh check DIR ROOT cpu|cuda  print a line for each thing that fetch, root and run would lack
#
# Every step can be repeated after an interruption.
set -euo pipefail
source "$(dirname "$0")/common.sh"

KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

mirror() {
  # shellcheck disable=SC2016
  echo "${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | head -n 1)}"
}

lacks_to_download() {
  lacks apt-get "use a Debian or Ubuntu machine, or pass your own PyTorch checkout"
  [[ -e $KEYRING ]] || echo "Debian's keyring is missing. To fix: apt-get install debian-archive-keyring"
  [[ $(mirror) ]] || echo "apt knows no Debian mirror. To fix: apt-get update, or set DEBIAN_MIRROR to a mirror's URL"
}

lacks_to_fetch() {
  [[ ! -e $1 ]] || return 0
  lacks_to_download
  lacks dpkg-source "apt-get install dpkg-dev"
}

lacks_to_run() {
  lacks unshare "apt-get install util-linux"
  lacks mount "apt-get install mount"
  if [[ $(id -u) != 0 ]]; then
    echo "the Debian build runs in a chroot. To fix: run it as root, or pass your own PyTorch checkout"
    return
  fi
  lacks chroot "put /usr/sbin on the PATH"
  if command -v unshare >/dev/null && ! unshare -m true 2>/dev/null; then
    echo "this root user may not mount. To fix: give the container CAP_SYS_ADMIN, or pass your own PyTorch checkout"
  fi
}

lacks_to_make_root() {
  [[ ! -e $1/.ready-$2 ]] || return 0
  lacks_to_download
  [[ -e $1/.bootstrapped ]] || lacks debootstrap "apt-get install debootstrap"
}

check() { { lacks_to_fetch "$1"; lacks_to_make_root "$2" "$3"; lacks_to_run; } | sort -u; }

# download deb|deb-src APT_ARGUMENT...: into $scratch, through package lists that leave the machine's own alone.
download() {
  local kind=$1 url
  shift
  stop_for "$(lacks_to_download)"
  url=$(mirror)
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  mkdir -p "$scratch/lists/partial"
  echo "$kind [signed-by=$KEYRING] $url trixie main" >"$scratch/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$scratch/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  (cd "$scratch" && "${apt[@]}" "$@")
}

fetch() {
  local target=$1
  [[ -e $target ]] && return
  stop_for "$(lacks_to_fetch "$target")"
  step "Fetching Debian's PyTorch source"
  download deb-src source --download-only pytorch
  mkdir -p "$(dirname "$target")"
  rm -rf "$target.partial"
  dpkg-source --no-check --no-copy -q -x "$scratch"/pytorch_*.dsc "$target.partial"
  mv "$target.partial" "$target"
}

headers() {
  local target=$1 package
  [[ -e $target ]] && return
  step "Fetching the headers of Debian's PyTorch"
  download deb download libtorch-dev libfmt-dev pybind11-dev
  for package in "$scratch"/*.deb; do dpkg-deb -x "$package" "$scratch/files"; done
  mkdir -p "$(dirname "$target")"
  rm -rf "$target.partial"
  mv "$scratch/files/usr/include" "$target.partial"
  mv "$target.partial" "$target"
}

# The mounts live in a private namespace, so none is left behind under the root.
run() {
  # shellcheck disable=SC2016
  unshare -m sh -c 'mount -t proc proc "$0/proc" && mount --rbind /sys "$0/sys" &&
    exec chroot "$0" env -i HOME=/root LC_ALL=C.UTF-8 PATH=/usr/sbin:/usr/bin MAX_JOBS="$2" bash -ec "$1"' \
    "$1" "$2" "${MAX_JOBS:-$(nproc)}"
}

root() {
  local root=$1 flavour=$2 url
  [[ -e $root/.ready-$flavour ]] && return
  stop_for "$(lacks_to_make_root "$root" "$flavour"; lacks_to_run)"
  url=$(mirror)
  if [[ ! -e $root/.bootstrapped ]]; then
    step "Making a Debian trixie root"
    debootstrap --variant=minbase trixie "$root" "$url"
    touch "$root/.bootstrapped"
  fi
  local packages=(
    clang-19 mold ccache cmake ninja-build make patch git
    flatbuffers-compiler protobuf-compiler nlohmann-json3-dev pybind11-dev
    lib{blas,lapack,cpuinfo,cpp-httplib,eigen3,fmt,fp16,flatbuffers,fxdiv,onnx,protobuf,protoc,psimd,pthreadpool,sleef}-dev
    python3-{dev,numpy,yaml,setuptools,wheel,pip,venv,pybind11,typing-extensions,sympy,filelock,jinja2,networkx,fsspec}
    python3-{expecttest,pytest} libgtest-dev libdnnl-dev libideep-dev
  )
  [[ $flavour == cpu ]] || packages+=(nvidia-cuda-toolkit g++-13 libcutlass-dev)
  step "Installing the packages of the $flavour build"
  echo "deb $url trixie main contrib non-free" >"$root/etc/apt/sources.list"
  run "$root" "export DEBIAN_FRONTEND=noninteractive; dpkg --configure -a; apt-get -qq update
    apt-get -q install -y --no-install-recommends ${packages[*]}; apt-get clean"
  touch "$root/.ready-$flavour"
}

case ${1:-} in
  fetch | headers | root | run | check) "$@" ;;
  *) die "usage: debian.sh fetch DIR | headers DIR | root ROOT cpu|cuda | run ROOT COMMAND | check DIR ROOT cpu|cuda" ;;
esac
