braid_test(data NO_TORCH SOURCES data_test.cpp DEPENDS braid_data)
