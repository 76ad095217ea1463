braid_library(optim SOURCES adamw.cpp clip.cpp optimizer.cpp DEPENDS braid_nn braid_ops)
