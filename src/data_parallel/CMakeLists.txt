braid_library(data_parallel
              SOURCES buckets.cpp fsdp_context.cpp replica.cpp distributed_sampler.cpp fully_shard.cpp
                      gates.cpp gradient_hooks.cpp gradient_watch.cpp sharded_layer.cpp sharded_parameter.cpp unit.cpp
              DEPENDS braid_nn)
