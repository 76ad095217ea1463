cmake_minimum_required(VERSION 3.25)
project(braid VERSION 0.1.0 DESCRIPTION "Composable distributed training for C++" LANGUAGES CXX)

option(BRAID_CLI "Build the trainer and the braid program" ${PROJECT_IS_TOP_LEVEL})
option(BRAID_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(BRAID_UNITY "Compile each folder as one source file: faster from cold, slower after an edit" ON)
option(BRAID_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
find_package(Threads REQUIRED)
find_package(LibTorch 2.11 REQUIRED)
include(BraidTargets)

add_library(braid INTERFACE)
add_library(braid::braid ALIAS braid)

# A folder depends only on those before it.
set(folders base schedule comm ops nn pipeline data_parallel tensor_parallel optim checkpoint launch)
if(BRAID_CLI)
  list(APPEND folders tokenizer data models train)
endif()
foreach(folder IN LISTS folders)
  braid_add_folder(braid/${folder})
endforeach()

if(BRAID_CLI)
  add_subdirectory(cli)
endif()
if(BRAID_TESTS)
  enable_testing()
  add_subdirectory(tests)
  braid_add_folder(examples)
  braid_add_folder(bench)
endif()
