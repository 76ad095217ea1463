braid_test(optim SOURCES muon_test.cpp optim_test.cpp DEPENDS braid_optim braid_test_helpers)
