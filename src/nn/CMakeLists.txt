braid_library(
  nn
  SOURCES device.cpp dropout.cpp init.cpp layer.cpp parameter.cpp partial_sums.cpp exact_sums.cpp replicas.cpp sequence.cpp
          verify.cpp
  DEPENDS braid_comm braid_ops)
