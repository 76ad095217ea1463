braid_library(optim SOURCES adamw.cpp clip.cpp DEPENDS braid_nn braid_ops)
