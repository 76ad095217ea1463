braid_library(
  nn
  SOURCES backward.cpp backward_end.cpp device.cpp dropout.cpp graph.cpp init.cpp layer.cpp parameter.cpp partial_sums.cpp
          recompute.cpp replicas.cpp sequence.cpp surroundings.cpp verify.cpp
  DEPENDS braid_comm braid_ops)
