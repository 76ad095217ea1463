braid_library(data_parallel
              SOURCES backward_end.cpp buckets.cpp data_parallel.cpp distributed_sampler.cpp gradient_hooks.cpp
                      gradient_watch.cpp replicas.cpp
              DEPENDS braid_nn)
