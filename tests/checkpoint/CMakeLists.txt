braid_test(checkpoint SOURCES checkpoint_test.cpp failure_saver_test.cpp safetensors_test.cpp
           DEPENDS braid::braid braid_test_helpers)
