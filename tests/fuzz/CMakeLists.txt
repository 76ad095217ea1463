if(NOT BRAID_CLI)
  return()
endif()

add_library(braid_fuzz_targets STATIC chats.cpp cluster.cpp corpus.cpp hub.cpp job.cpp model.cpp mutation.cpp parts.cpp
                                      report.cpp schedule.cpp targets.cpp token_files.cpp tokenizer.cpp weights.cpp)
target_link_libraries(braid_fuzz_targets PUBLIC braid_train PRIVATE found::z)
target_link_options(braid_fuzz_targets INTERFACE LINKER:--wrap=nanosleep) # See parts.cpp.
braid_use_torch(braid_fuzz_targets braid_test_pch)
braid_test(fuzz SOURCES findings_test.cpp fuzz_test.cpp DEPENDS braid_fuzz_targets)

if(BRAID_FUZZ)
  add_executable(fuzz_parsers libfuzzer.cpp)
  # The linker keeps the first copy of a template, and these libraries' copies are optimised and have assertions.
  target_link_libraries(fuzz_parsers PRIVATE braid_tokenizer braid_data braid_fuzz_targets)
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)
endif()
