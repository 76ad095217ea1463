braid_test(nn SOURCES backward_test.cpp layer_test.cpp DEPENDS braid_test_helpers)
