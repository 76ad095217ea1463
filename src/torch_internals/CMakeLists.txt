braid_library(torch_internals SOURCES autograd.cpp nvrtc.cpp script_function.cpp script_graph.cpp tensor.cpp threads.cpp
              DEPENDS braid_support PRIVATE ${CMAKE_DL_LIBS})
