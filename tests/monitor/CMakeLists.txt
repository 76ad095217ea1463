braid_test(monitor NO_TORCH SOURCES inquiry_test.cpp DEPENDS braid_monitor)
