if(NOT BRAID_CLI)
  return()
endif()

add_library(braid_fuzz_targets STATIC parsers.cpp)
target_link_libraries(braid_fuzz_targets PUBLIC braid_chat braid_checkpoint braid_data braid_schedule)
braid_use_torch(braid_fuzz_targets braid_test_pch)
braid_test(fuzz SOURCES fuzz_test.cpp DEPENDS braid_fuzz_targets)

if(BRAID_FUZZ)
  add_executable(fuzz_parsers libfuzzer.cpp)
  target_link_libraries(fuzz_parsers PRIVATE braid_fuzz_targets)
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)
endif()
