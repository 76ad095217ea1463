braid_test(ops SOURCES accumulation_test.cpp kernels_test.cpp operators_test.cpp
           DEPENDS braid_ops braid_test_helpers hwy::hwy)
