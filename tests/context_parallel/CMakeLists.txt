braid_test(context_parallel SOURCES decoder_test.cpp
           DEPENDS braid::braid braid_test_helpers)
