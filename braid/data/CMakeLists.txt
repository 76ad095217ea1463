braid_library(data NO_TORCH SOURCES npy.cpp samples.cpp tokens.cpp DEPENDS braid_base)
