braid_test(checkpoint SOURCES checkpoint_test.cpp failure_saver_test.cpp safetensors_test.cpp
           DEPENDS braid::braid braid_test_helpers)

add_executable(surviving_rank surviving_rank.cpp)
target_link_libraries(surviving_rank PRIVATE braid::braid)
braid_use_torch(surviving_rank braid_test_pch)
