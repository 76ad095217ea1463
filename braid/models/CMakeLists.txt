braid_library(models SOURCES llama.cpp DEPENDS braid_nn braid_ops)
