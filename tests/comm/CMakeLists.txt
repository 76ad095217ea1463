braid_test(comm SOURCES conformance_test.cpp control_test.cpp failure_test.cpp join_test.cpp parts_test.cpp
                        rooted_test.cpp
           DEPENDS braid_test_helpers)

foreach(program early_leaver faulty_rank)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE braid_comm braid_launch)
  braid_use_torch(${program} braid_test_pch)
endforeach()

add_executable(joining_rank joining_rank.cpp)
target_link_libraries(joining_rank PRIVATE braid_data_parallel braid_launch)
braid_use_torch(joining_rank braid_test_pch)
