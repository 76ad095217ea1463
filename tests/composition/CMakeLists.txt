braid_test(composition SOURCES batch_norm_test.cpp
           lifetimes_test.cpp losses_test.cpp ownership_test.cpp precision_test.cpp schedules_test.cpp
           static_graph_test.cpp stock_calls_test.cpp transformations_test.cpp DEPENDS braid::braid braid_test_helpers)
