#!/usr/bin/env bash
# Builds Debian's PyTorch source, unoptimised, from the current folder. Run it through `debian.sh run`.
#
#   quick_build.sh cpu|cuda                 the wheel, into dist/
#   quick_build.sh cpu|cuda NINJA_TARGET... only these targets
set -euo pipefail
flavour=${1:-}
[[ $flavour == cpu || $flavour == cuda ]] || {
  echo "usage: quick_build.sh cpu|cuda [NINJA_TARGET...]" >&2
  exit 1
}
shift

# Both flavours build at one path, so that ccache gives the second the objects that they have in common.
mkdir -p /pytorch
mount --bind . /pytorch
cd /pytorch
own=$PWD/.quick_build
mkdir -p "$own"

exec 9>"$own/lock"
flock -n 9 || { echo "Waiting for another build of this tree to end" && flock 9; }

# Writes standard input to a file, unless that would only change its date and so set off CMake.
update() {
  cat >"$1.new"
  if cmp -s "$1.new" "$1"; then rm "$1.new"; else mv "$1.new" "$1"; fi
}

update "$own/project.cmake" <<'CMAKE'
function(tune_quick_build)
  target_precompile_headers(torch_cpu PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:ATen/ATen.h;torch/library.h;torch/csrc/jit/ir/ir.h;torch/csrc/autograd/function.h>")
  target_precompile_headers(torch_python PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:torch/csrc/jit/python/pybind_utils.h>")
  if(TARGET torch_cuda)
    target_precompile_headers(torch_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:ATen/ATen.h>")
  endif()
  # Debian drops the run path, as it installs the libraries system-wide. A wheel needs it.
  foreach(target c10 c10_cuda caffe2_nvrtc nnapi_backend shm torch torch_cpu torch_cuda torch_cuda_linalg
      torch_global_deps torch_python torch_shm_manager)
    if(TARGET ${target})
      set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib")
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL tune_quick_build)
CMAKE

# The wide precompiled header makes calls ambiguous in a few files. Those get a second try without it.
update "$own/cxx" <<'LAUNCHER'
#!/bin/bash
ccache "$@" 2>/dev/null && exit
plain=()
while (($#)); do
  if [[ $1 == -Xclang && ($2 == -include-pch || $2 == -include) ]]; then shift 4; else plain+=("$1") && shift; fi
done
exec ccache "${plain[@]}"
LAUNCHER

# Kernels are compiled to unoptimised PTX, which the driver assembles on first use: that takes a third of the time.
# The driver can then need minutes for one file, so those that check_wheel.sh uses are compiled in full. A file that
# needs the optimiser, as inline assembly can, gets it on a second try. g++ lacks one of clang's warnings.
update "$own/nvcc" <<'LAUNCHER'
#!/bin/bash
common='AbsKernel|Activation(LeakyRelu|Threshold)|Binary(Bitwise|DivTrue|Mul)|Compare|ConvolutionMM2d|Copy\.|Dropout'
common+='|Distribution(Bernoulli|Normal|Uniform)|FillKernel|Foreach(Binary|Pointwise|Ternary|Unary)|fused_adamw?_impl'
common+='|FusedSgd|Indexing|layer_norm|Lerp|Normalization|Pointwise|PowKernel|RangeFactories|Rrelu|Shape|Sleep|SoftMax'
common+='|Reduce(Logic|MaxValues|Moment|SumProd)|TensorCompare|UfuncCUDA_add'
common+='|Unary(Fraction|Geometric(Cos|Sin|Tanh)|Ops|Sign)Kernel'
common+='|ActivationGelu|Binary(DivFloor|LogicalOps|Remainder)|cub-RadixSort|DistributionRandom|IndexKernel|MaxMinElement'
common+='|Nonzero|ReduceNorm|Sort(\.|Stable)|Unique'
command=()
for word; do
  [[ $word == -Wunused-private-field ]] || command+=("$word")
done
[[ $* =~ /($common)[^/]*cu\.o ]] && exec "${command[@]}"
command=("${command[@]/code=sm_/code=compute_}")
"${command[@]}" -Xcicc -O0 2>/dev/null || exec "${command[@]}"
LAUNCHER
chmod +x "$own/cxx" "$own/nvcc"

# Debian's source has a fixed local version and ignores PYTORCH_BUILD_VERSION. An earlier build has left its own there.
release=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' torch/cuda/graph_liveness/_version.py)
sed -E "s/'\+(debian|liveness[^']*)'/'+liveness.$release.$flavour'/" tools/generate_torch_version.py |
  update tools/generate_torch_version.py

export USE_SYSTEM_LIBS=1 BLAS=Generic GENERIC_BLAS_LIBRARIES=blas ONNX_NAMESPACE=onnx LDFLAGS=-fuse-ld=mold
export CC=clang-19 CXX=clang++-19 CMAKE_CXX_COMPILER_LAUNCHER=$own/cxx CMAKE_PROJECT_Torch_INCLUDE=$own/project.cmake
export CMAKE_BUILD_TYPE=Debug CMAKE_C_FLAGS_DEBUG=-w CMAKE_DISABLE_FIND_PACKAGE_AVX=ON
# Clang 18 changed how some templates are mangled, and the .cu files get their names from g++.
export CMAKE_CXX_FLAGS_DEBUG="-w -fclang-abi-compat=17 -Xclang -fno-pch-timestamp"
export CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
# A wheel cannot hold symbolic links, so it would hold each versioned library three times.
export CMAKE_PLATFORM_NO_VERSIONED_SONAME=ON
export BUILD_TEST=0 USE_PRECOMPILED_HEADERS=1 USE_CUDA=0
for option in CCACHE DISTRIBUTED MKLDNN FBGEMM XNNPACK NNPACK PYTORCH_QNNPACK KINETO ITT OPENMP NUMA ROCM XPU \
  CUDNN CUSPARSELT CUDSS NCCL MAGMA FLASH_ATTENTION MEM_EFF_ATTENTION; do export "USE_$option=0"; done
if [[ $flavour == cuda ]]; then
  export USE_CUDA=1 TORCH_CUDA_ARCH_LIST=9.0 CUDAHOSTCXX=g++-13
  export CMAKE_CUDA_FLAGS_DEBUG=-w CMAKE_CUDA_COMPILER_LAUNCHER=$own/nvcc
else
  # The copy guard has a case for oneDNN tensors.
  export USE_MKLDNN=1
fi

# CMake finds many sources by glob, and ninja does not notice when one comes or goes.
sources=$(find aten/src c10 torch/csrc -name generated -prune -o -type f \( -name '*.cpp' -o -name '*.cu' -o -name '*.h' \) \
  -print | sort | grep -v -e 'mobile_bytecode_generated.h$' -e 'include/torch/version.h$' | cksum)
if [[ ! -e build/build.ninja ]]; then
  (cd torch/csrc/jit/serialization && flatc --cpp --gen-mutable --scoped-enums mobile_bytecode.fbs)
  python3 setup.py build --cmake-only
elif [[ $sources != "$(cat "$own/sources" 2>/dev/null)" ]]; then
  cmake build
fi
echo "$sources" >"$own/sources"

# setup.py would run ninja too, but printing every command line and stopping at the first error.
ninja -C build -j "$MAX_JOBS" -k 0 "${@:-install}"
if (($# == 0)); then
  rm -rf dist build/lib.* build/bdist.*
  python3 setup.py --quiet bdist_wheel
fi
