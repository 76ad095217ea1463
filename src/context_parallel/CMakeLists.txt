braid_library(context_parallel SOURCES own_queries.cpp row_exchange.cpp sequence.cpp shard_styles.cpp
                                       split_attention.cpp style.cpp
              DEPENDS braid_tensor_parallel)
