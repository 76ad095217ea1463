braid_test(ops SOURCES accumulation_test.cpp attention_test.cpp kernels_test.cpp
                       linear_cross_entropy_test.cpp operators_test.cpp
                       experts_test.cpp
           DEPENDS braid_mock braid_ops braid_test_helpers hwy::hwy)
# Fast convolutions replace the process's allocator, whose reports the other tests read.
braid_test(convolution SOURCES convolution_test.cpp DEPENDS braid_ops braid_test_helpers hwy::hwy)
