braid_test(data NO_TORCH SOURCES data_test.cpp inputs_test.cpp mixture_test.cpp packing_test.cpp prepare_test.cpp tokens_test.cpp DEPENDS braid_data)
