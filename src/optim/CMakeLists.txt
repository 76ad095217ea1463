braid_library(optim SOURCES adamw.cpp clip.cpp offload.cpp optimizer.cpp DEPENDS braid_nn braid_ops)
