braid_test(base NO_TORCH SOURCES base_test.cpp DEPENDS braid_base)
