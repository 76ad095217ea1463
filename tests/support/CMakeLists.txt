add_library(braid_test_support STATIC mlp.cpp parity.cpp ranks.cpp unet.cpp)
target_link_libraries(braid_test_support PUBLIC braid_nn GTest::gmock)
braid_use_torch(braid_test_support braid_test_pch)
