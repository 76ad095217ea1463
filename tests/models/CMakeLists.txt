braid_test(models SOURCES llama_test.cpp DEPENDS braid_models braid_test_helpers)
