add_library(braid_test_helpers STATIC mlp.cpp parity.cpp ranks.cpp unet.cpp)
target_link_libraries(braid_test_helpers PUBLIC braid_nn GTest::gmock)
braid_use_torch(braid_test_helpers braid_test_pch)
