braid_test(lora SOURCES decoder_test.cpp experts_test.cpp modules_test.cpp DEPENDS braid::braid braid_test_helpers)
