braid_test(optim SOURCES optim_test.cpp DEPENDS braid_optim braid_test_helpers)
