braid_test(comm SOURCES conformance_test.cpp failure_test.cpp parts_test.cpp DEPENDS braid_test_support)
