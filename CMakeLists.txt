cmake_minimum_required(VERSION 3.21)
project(torch_graph_liveness LANGUAGES C CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/Torch.cmake)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# torch is always imported first, so its libraries are found without a search path.
set(CMAKE_SKIP_RPATH ON)
set(package torch_graph_liveness)
set(SANITIZE "" CACHE STRING "The value for -fsanitize=, which tools/sanitize.sh sets")

add_library(zero_tensor_copy MODULE addon/copy_guard.cpp)
target_link_libraries(zero_tensor_copy PRIVATE torch_headers torch_cpu c10)
install(TARGETS zero_tensor_copy DESTINATION ${package})

set(with_cuda False)
if(TORCH_CUDA)
  set(with_cuda True)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS
    c10/cuda/liveness/*.cpp aten/src/ATen/cuda/liveness/*.cpp torch/csrc/cuda/liveness/*.c*)
  # It needs the patched CUDAGraph. addon/ has its twin.
  list(FILTER sources EXCLUDE REGEX "GraphBindings\\.cpp$")
  Python_add_library(_C MODULE WITH_SOABI addon/module.cpp ${sources})
  target_link_libraries(_C PRIVATE torch_headers torch_python torch_cuda torch_cpu c10_cuda c10 ${CMAKE_DL_LIBS})
  # Calls between our own functions skip the PLT. The allocator hook is that sensitive.
  target_compile_options(_C PRIVATE -fno-semantic-interposition -fno-plt)
  target_link_options(_C PRIVATE -Wl,-Bsymbolic-functions)
  # A capture pays mostly for cache misses, so small, joined code is the fastest.
  target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O2>)
  if(SANITIZE)
    target_compile_options(_C PRIVATE -fsanitize=${SANITIZE} -fno-sanitize-recover=all -g1)
    target_compile_definitions(_C PRIVATE _GLIBCXX_ASSERTIONS)
    target_link_options(_C PRIVATE -fsanitize=${SANITIZE})
  endif()
  include(CheckIPOSupported)
  check_ipo_supported(RESULT has_lto)
  # Parsing torch's headers is most of the build. clang-tidy needs each file's own command.
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
    set_target_properties(_C PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ${has_lto})
    set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    foreach(source ${sources})
      # One for each folder, but all the layers of the bindings share theirs.
      get_filename_component(folder ${source} DIRECTORY)
      file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${folder})
      string(REGEX REPLACE "^torch/.*" torch group ${folder})
      string(MAKE_C_IDENTIFIER ${group} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endforeach()
    if(SANITIZE)
      # That build is not optimized, so one large group is the fastest.
      list(FILTER sources EXCLUDE REGEX "/c10/cuda/liveness/")
      set_source_files_properties(addon/module.cpp ${sources} PROPERTIES UNITY_GROUP torch)
    endif()
  endif()
  install(TARGETS _C DESTINATION ${package})
endif()

file(CONFIGURE OUTPUT _built_for.py CONTENT [[
TORCH_VERSION = "@TORCH_VERSION@"
TORCH_COMMIT = "@TORCH_COMMIT@"
CUDA = @with_cuda@
]] @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_built_for.py" torch/cuda/graph_liveness/_version.py DESTINATION ${package})
# The package stands where torch.cuda stands in a patched tree.
install(DIRECTORY addon/${package}/ torch/cuda/ DESTINATION ${package} FILES_MATCHING PATTERN "*.py"
  PATTERN __pycache__ EXCLUDE)

# For `build.sh bench`. The core needs no CUDA header, apart from the file that listens to the allocator.
file(GLOB core CONFIGURE_DEPENDS c10/cuda/liveness/*.cpp aten/src/ATen/cuda/liveness/inputs/Attribution.cpp
  aten/src/ATen/cuda/liveness/inputs/Inputs.cpp)
list(FILTER core EXCLUDE REGEX "AllocatorWatcher\\.cpp$")
add_executable(core_benchmark EXCLUDE_FROM_ALL benchmarks/core.cpp ${core})
target_link_libraries(core_benchmark PRIVATE torch_headers torch_cpu c10 ${CMAKE_DL_LIBS})
target_link_options(core_benchmark PRIVATE "LINKER:-rpath,${TORCH_FOLDER}/lib")
# Or clang-tidy would check the core twice.
set_target_properties(core_benchmark PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# For the same command: the hooks that the checker could use, with nothing behind them.
if(TORCH_CUDA)
  add_library(floors MODULE EXCLUDE_FROM_ALL benchmarks/allocator_tracker.cpp benchmarks/op_observers.cpp)
  target_link_libraries(floors PRIVATE torch_headers torch_cpu c10_cuda c10)
endif()
