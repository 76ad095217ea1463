braid_test(ddp SOURCES ddp_data_test.cpp ddp_gradients_test.cpp ddp_hooks_test.cpp ddp_sparse_test.cpp
           DEPENDS braid_data_parallel braid_optim braid_pipeline braid_test_helpers)
braid_test(fully_shard SOURCES fully_shard_layouts_test.cpp fully_shard_test.cpp mixed_dtypes_test.cpp
                               second_derivatives_test.cpp
           DEPENDS braid_data_parallel braid_optim braid_test_helpers)
