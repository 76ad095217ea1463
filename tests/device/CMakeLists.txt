if(NOT BRAID_CLI)
  return()
endif()

# These tests run on the mock in device_test, and on GPUs in device_gpu_test.
add_library(braid_device_tests OBJECT collectives_test.cpp five_axes_test.cpp kernels_test.cpp layouts_test.cpp
                                      operators_test.cpp trainer_test.cpp)
target_link_libraries(braid_device_tests PUBLIC braid_train braid_test_helpers)
braid_use_torch(braid_device_tests braid_test_pch)

braid_test(device SOURCES context_test.cpp defaults_test.cpp failures_test.cpp launches_test.cpp mock_devices.cpp mock_test.cpp
                          timeline_test.cpp waits_test.cpp
           DEPENDS braid_device_tests braid_mock)
# LibTorch would take its pinned memory from a real GPU, if it saw one.
set_tests_properties(device PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES= COST 1000)

add_test(NAME device.fallbacks COMMAND device_test --gtest_brief=1 --gtest_filter=DeviceTrainer.*:Defaults.*)
set_tests_properties(device.fallbacks PROPERTIES ENVIRONMENT "CUDA_VISIBLE_DEVICES=;BRAID_GPU_KERNELS=0" TIMEOUT ${timeout})

braid_test(device_gpu SOURCES gpu_devices.cpp DEPENDS braid_device_tests)
if(NOT BRAID_CUDA)
  set_tests_properties(device_gpu PROPERTIES DISABLED ON)
endif()
