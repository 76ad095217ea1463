braid_library(torch_internals SOURCES autograd.cpp tensor.cpp DEPENDS braid_support)
