braid_test(base NO_TORCH SOURCES base_test.cpp console_test.cpp json_test.cpp DEPENDS braid_base)
