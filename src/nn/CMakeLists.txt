braid_library(
  nn
  SOURCES device.cpp dropout.cpp exact_sums.cpp gather.cpp init.cpp layer.cpp master_gradients.cpp mixed_dtypes.cpp
          new_tensors.cpp parameter.cpp partial_sums.cpp precision.cpp recompute.cpp replicas.cpp residence.cpp script_module.cpp
          script_values.cpp sequence.cpp stock_calls.cpp verify.cpp
  DEPENDS braid_comm braid_ops)
