braid_test(composition SOURCES schedules_test.cpp DEPENDS braid::braid braid_test_helpers)
