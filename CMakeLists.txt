cmake_minimum_required(VERSION 3.25)
file(STRINGS include/braid/version.h version REGEX kVersion)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(braid VERSION ${version} DESCRIPTION "Composable distributed training for C++" LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "braid needs g++ 12 or later, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Load a newer compiler, or name one in CXX.")
endif()

option(BRAID_CLI "Build the trainer and the braid program" ${PROJECT_IS_TOP_LEVEL})
option(BRAID_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(BRAID_INSTALL "Add rules to install braid" ${PROJECT_IS_TOP_LEVEL})
option(BRAID_CUDA "Use GPUs and NCCL; needs a LibTorch with CUDA" OFF)
option(BRAID_ARROW "Let the trainer read Parquet, Arrow and CSV, if Apache Arrow is found" ON)
option(BRAID_UNITY "Compile each folder as one source file: faster from cold, slower after an edit" ON)
option(BRAID_WERROR "Treat warnings as errors" OFF)
set(BRAID_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize: address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
find_package(Threads REQUIRED)
set(LibTorch_WITH_CUDA ${BRAID_CUDA})
find_package(LibTorch 2.11 REQUIRED)
include(BraidDependencies)
include(BraidNvcc)
include(BraidTargets)

add_library(braid INTERFACE)
add_library(braid::braid ALIAS braid)

# A folder depends only on those before it.
set(library_folders support monitor schedule kernels torch_internals gpu comm launch autograd ops nn pipeline
                    data_parallel tensor_parallel optim checkpoint models lora c_api)
foreach(folder IN LISTS library_folders)
  add_subdirectory(src/${folder})
endforeach()

if(BRAID_CLI)
  add_subdirectory(trainer)
  add_subdirectory(cli)
endif()
if(BRAID_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
if(BRAID_INSTALL)
  include(BraidInstall)
endif()
