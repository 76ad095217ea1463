braid_library(tensor_parallel
              SOURCES loss.cpp outside_uses.cpp parallelize.cpp partition.cpp redistribute.cpp region.cpp styles.cpp
              DEPENDS braid_nn)
