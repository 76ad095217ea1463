braid_library(autograd SOURCES backward.cpp backward_end.cpp forward_context.cpp graph.cpp opaque.cpp recomputation.cpp
                               tape.cpp
              DEPENDS braid_torch_internals)
