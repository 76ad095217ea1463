braid_library(models SOURCES attention.cpp block.cpp costs.cpp decoder.cpp decoder_config.cpp decoder_plan.cpp
                             decoding.cpp embeddings.cpp head.cpp norm.cpp projection.cpp
              DEPENDS braid_tensor_parallel)
