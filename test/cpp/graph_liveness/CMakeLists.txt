# Tests of the checker's core. They build beside any torch, with or without CUDA.
# test/core/test_cpp.py builds and runs them.
cmake_minimum_required(VERSION 3.18)
project(graph_liveness_core_test CXX)

set(TORCH_FOLDER "" CACHE PATH "The folder of the torch package")
set(TORCH_CXX11_ABI 1 CACHE STRING "torch.compiled_with_cxx11_abi(), as 0 or 1")
set(SANITIZE "" CACHE STRING "The value for -fsanitize=")

get_filename_component(root ../../.. ABSOLUTE)
file(GLOB core CONFIGURE_DEPENDS "${root}/c10/cuda/liveness/*.cpp")
set(inputs "${root}/aten/src/ATen/cuda/liveness/inputs")
list(APPEND core "${inputs}/Attribution.cpp" "${inputs}/Inputs.cpp")
list(FILTER core EXCLUDE REGEX "AllocatorWatcher\\.cpp$")
file(GLOB tests CONFIGURE_DEPENDS *.cpp)
find_package(Threads REQUIRED)
find_package(GTest REQUIRED)

# Parsing c10's headers is most of the build.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include_directories("${root}" "${root}/aten/src")
include_directories(SYSTEM "${TORCH_FOLDER}/include")
link_directories("${TORCH_FOLDER}/lib")
add_compile_definitions(
  NDEBUG C10_CUDA_NO_CMAKE_CONFIGURE_FILE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI} _GLIBCXX_ASSERTIONS)
add_compile_options(-g1 -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SANITIZE})
endif()

add_library(core OBJECT ${core})
# With a sanitizer, optimizing takes longer than it saves.
if(NOT SANITIZE)
  target_compile_options(core PRIVATE -O2)
endif()

# Unoptimized and with exports, for the tests that name stack frames.
add_executable(core_test ${tests})
target_compile_options(core_test PRIVATE -O0)
set_target_properties(core_test PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(core_test PRIVATE core torch_cpu c10 GTest::gtest Threads::Threads ${CMAKE_DL_LIBS})
