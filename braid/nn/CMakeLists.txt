braid_library(
  nn
  SOURCES backward.cpp graph.cpp init.cpp layer.cpp parameter.cpp partial_sums.cpp recompute.cpp surroundings.cpp
  DEPENDS braid_comm braid_ops)
