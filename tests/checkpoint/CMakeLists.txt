braid_test(checkpoint SOURCES safetensors_test.cpp DEPENDS braid_checkpoint)
