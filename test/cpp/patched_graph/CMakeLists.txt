# Tests the libraries of the installed torch, which is patched. Or, given a patched 2.6.0 TREE, runs its CUDAGraph.cpp on
# an installed torch 2.11, which spares a CUDA build. See build.sh.
cmake_minimum_required(VERSION 3.21)
project(patched_graph LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(GTest REQUIRED)
include(../../../cmake/Torch.cmake)
add_executable(patched_graph_test patched_graph_test.cpp)
target_link_options(patched_graph_test PRIVATE -Wl,--no-as-needed)
target_link_libraries(patched_graph_test PRIVATE torch_headers torch_cuda torch_cpu c10_cuda c10 GTest::gtest_main)
if(NOT TREE)
  find_library(toolkit_cudart cudart HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES lib64 REQUIRED)
  target_link_libraries(patched_graph_test PRIVATE "${toolkit_cudart}")
  return()
endif()

if(NOT TORCH_CUDA OR NOT TORCH_VERSION MATCHES "^2\\.11\\.")
  message(FATAL_ERROR "The shim fits a CUDA build of torch 2.11, not ${TORCH_VERSION}.")
endif()
file(GLOB cudart "${TORCH_FOLDER}/../nvidia/*/lib/libcudart.so.*")
list(GET cudart 0 cudart)

# Only these headers come from the tree. All others must be those of the libraries.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${TREE}"
  "${TREE}/c10/cuda/CUDAGraphInputs.h" "${TREE}/c10/cuda/liveness/*.h"
  "${TREE}/aten/src/ATen/cuda/CUDAGraph.h" "${TREE}/aten/src/ATen/cuda/CUDAGraphLiveness.h"
  "${TREE}/aten/src/ATen/cuda/liveness/*.h")
foreach(header IN LISTS headers)
  string(REPLACE "aten/src/" "" name "${header}")
  configure_file("${TREE}/${header}" "include/${name}" COPYONLY)
endforeach()

set(aten "${TREE}/aten/src/ATen/cuda")
# The core alone, which must need no layer.
file(GLOB checker CONFIGURE_DEPENDS "${TREE}/c10/cuda/liveness/*.cpp" "${aten}/liveness/*.cpp"
  "${aten}/liveness/record/*.cpp" "${aten}/liveness/inputs/*.cpp")
target_sources(patched_graph_test PRIVATE shim.cpp "${aten}/CUDAGraph.cpp" "${aten}/CUDAGraphLiveness.cpp" ${checker})
set_source_files_properties("${aten}/CUDAGraph.cpp" PROPERTIES
  COMPILE_OPTIONS "-include;${CMAKE_CURRENT_SOURCE_DIR}/shim.h")
# Parsing torch's headers is most of the build.
set_target_properties(patched_graph_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group c10/cuda/liveness ATen/cuda/liveness liveness/record liveness/inputs)
  set(members ${checker})
  list(FILTER members INCLUDE REGEX "${group}/[^/]*\\.cpp$")
  string(MAKE_C_IDENTIFIER ${group} name)
  set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${name})
endforeach()
# The generator in libtorch_cuda calls back into CUDAGraph, and must reach this one.
set_target_properties(patched_graph_test PROPERTIES ENABLE_EXPORTS ON POSITION_INDEPENDENT_CODE ON)
target_include_directories(patched_graph_test PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/include")
target_compile_options(patched_graph_test PRIVATE -Wno-sign-compare)
target_link_libraries(patched_graph_test PRIVATE "${cudart}" ${CMAKE_DL_LIBS})
