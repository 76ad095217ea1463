braid_library(models SOURCES decoding.cpp gpt2.cpp llama.cpp DEPENDS braid_tensor_parallel)
