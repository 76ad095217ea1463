braid_library(data_parallel
              SOURCES buckets.cpp data_parallel.cpp distributed_sampler.cpp drift_check.cpp fsdp_context.cpp fully_shard.cpp
                      gates.cpp global_batch_norm.cpp gradient_hooks.cpp replica.cpp replicated_parameter.cpp
                      sharded_layer.cpp sharded_parameter.cpp sparse_gradients.cpp sync_batch_norm.cpp token_axes.cpp unit.cpp
              DEPENDS braid_nn)
