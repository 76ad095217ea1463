braid_test(comm SOURCES conformance_test.cpp failure_test.cpp parts_test.cpp DEPENDS braid_test_support)

add_executable(early_leaver early_leaver.cpp)
target_link_libraries(early_leaver PRIVATE braid_comm)
braid_use_torch(early_leaver braid_test_pch)
