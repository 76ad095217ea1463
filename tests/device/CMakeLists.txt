if(BRAID_CLI)
  braid_test(device SOURCES device_test.cpp mock.cpp mock_nccl.cpp DEPENDS braid_train braid_test_helpers)
endif()
