braid_test(schedule NO_TORCH SOURCES generators_test.cpp DEPENDS braid_schedule)
