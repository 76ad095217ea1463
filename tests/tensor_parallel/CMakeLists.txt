braid_test(tensor_parallel SOURCES parallelize_test.cpp redistribute_test.cpp traced_test.cpp
           DEPENDS braid::braid braid_test_helpers)
