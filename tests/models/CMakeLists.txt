braid_test(models SOURCES costs_test.cpp decoder_test.cpp head_test.cpp hooks_test.cpp
           DEPENDS braid_models braid_test_helpers)
