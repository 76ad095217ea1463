find_package(GTest REQUIRED)

# Tests spend their time in the library, so they are compiled for speed of compilation.
add_compile_options(-O0)
include_directories(.. ../src ../trainer)
# Also for targets that are no tests: without its definitions, g++ refuses the precompiled headers.
link_libraries(GTest::gmock)
braid_precompile(braid_test_pch HEADERS <gtest/gtest.h> <gmock/gmock.h> DEPENDS GTest::gmock)
braid_precompile(braid_no_torch_test_pch NO_TORCH HEADERS <gtest/gtest.h> <gmock/gmock.h> DEPENDS GTest::gmock)

set(timeout 900)
if(BRAID_SANITIZE)
  set(timeout 3600)
endif()

# Each test program leaves a JUnit report here, in which scripts/skips.py finds the tests that were skipped.
set(reports ${CMAKE_CURRENT_BINARY_DIR}/reports)

# The trainer's tests run more Gloo ranks than there are cores. Gloo's polling thread then preempts the thread that woke
# it, and spins until that one releases a lock. Under SCHED_BATCH a thread that wakes does not preempt another.
execute_process(COMMAND chrt --batch 0 true RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
if(status EQUAL 0)
  set(train_launcher chrt --batch 0)
endif()

# braid_test(<folder> [NO_TORCH] SOURCES ... DEPENDS ...) makes bin/<folder>_test, and one CTest test of it.
function(braid_test folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TORCH" "" "SOURCES;DEPENDS")
  add_executable(${folder}_test ${arg_SOURCES})
  target_link_libraries(${folder}_test PRIVATE GTest::gtest_main ${arg_DEPENDS})
  if(arg_NO_TORCH)
    braid_use_pch(${folder}_test braid_no_torch_test_pch)
  else()
    braid_use_torch(${folder}_test braid_test_pch)
  endif()
  add_test(NAME ${folder} COMMAND ${${folder}_launcher} $<TARGET_FILE:${folder}_test> --gtest_brief=1
                                  --gtest_output=xml:${reports}/${folder}.xml)
  set_tests_properties(${folder} PROPERTIES TIMEOUT ${timeout})
endfunction()

foreach(folder helpers mock ${library_folders} composition torchscript device docs fuzz)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
    add_subdirectory(${folder})
  endif()
endforeach()
if(BRAID_CLI)
  foreach(folder tokenizer chat data train python)
    add_subdirectory(${folder})
  endforeach()
endif()
