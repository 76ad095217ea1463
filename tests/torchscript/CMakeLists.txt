braid_test(torchscript SOURCES script_test.cpp DEPENDS braid_checkpoint braid_data_parallel braid_pipeline braid_test_helpers)

# For tests/python/test_torchscript.py.
add_executable(script_probe probe.cpp)
target_link_libraries(script_probe PRIVATE braid_data_parallel braid_pipeline braid_test_helpers)
braid_use_torch(script_probe braid_test_pch)
