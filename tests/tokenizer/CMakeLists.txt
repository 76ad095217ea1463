braid_test(tokenizer NO_TORCH SOURCES files_test.cpp DEPENDS braid_tokenizer)
