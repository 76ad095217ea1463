braid_library(data_parallel
              SOURCES backward_end.cpp buckets.cpp conductor.cpp data_parallel.cpp distributed_sampler.cpp
                      fully_shard.cpp gates.cpp gradient_hooks.cpp gradient_watch.cpp replicas.cpp sharded_layer.cpp
                      sharded_parameter.cpp unit.cpp
              DEPENDS braid_nn)
