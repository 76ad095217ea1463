braid_test(tokenizer NO_TORCH SOURCES files_test.cpp DEPENDS braid_tokenizer)

# For tests/python/test_tokenizers.py.
add_executable(tokenizer_probe probe.cpp)
target_link_libraries(tokenizer_probe PRIVATE braid_tokenizer)
braid_use_pch(tokenizer_probe braid_no_torch_test_pch)
