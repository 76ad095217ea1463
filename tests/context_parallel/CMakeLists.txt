braid_test(context_parallel SOURCES decoder_test.cpp modules_test.cpp resources_test.cpp
           DEPENDS braid::braid braid_test_helpers)
