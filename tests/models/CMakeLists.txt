braid_test(models SOURCES costs_test.cpp decoder_test.cpp head_test.cpp hooks_test.cpp packing_test.cpp
                          routed_test.cpp router_test.cpp
           DEPENDS braid_mock braid_models braid_pipeline braid_test_helpers)
