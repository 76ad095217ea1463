braid_library(data_parallel
              SOURCES backward_end.cpp replicas.cpp
              DEPENDS braid_nn)
