braid_test(expert_parallel SOURCES expert_parallel_test.cpp DEPENDS braid::braid braid_test_helpers)
