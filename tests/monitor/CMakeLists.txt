braid_test(monitor NO_TORCH SOURCES diagnosis_test.cpp DEPENDS braid_monitor)
