braid_test(watch NO_TORCH SOURCES inquiry_test.cpp DEPENDS braid_watch)
