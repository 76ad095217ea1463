add_library(braid_test_models STATIC ../support/mlp.cpp ../support/parity.cpp)
target_link_libraries(braid_test_models PUBLIC braid_nn braid_test_support GTest::gmock)
braid_use_torch(braid_test_models braid_test_pch)

braid_test(nn SOURCES backward_test.cpp layer_test.cpp DEPENDS braid_test_models)
