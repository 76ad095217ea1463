braid_library(torch_internals SOURCES autograd.cpp nvrtc.cpp tensor.cpp threads.cpp DEPENDS braid_support
              PRIVATE ${CMAKE_DL_LIBS})
