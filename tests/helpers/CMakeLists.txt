add_library(braid_test_helpers STATIC mlp.cpp parity.cpp ranks.cpp unet.cpp)
target_link_libraries(braid_test_helpers PUBLIC braid_nn GTest::gmock)
braid_use_torch(braid_test_helpers braid_test_pch)

add_library(tripwire MODULE tripwire.cpp)
braid_use_torch(tripwire braid_test_pch)
set_target_properties(tripwire PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_library(nfs_locks MODULE nfs_locks.cpp)
set_target_properties(nfs_locks PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} LINK_LIBRARIES "")
