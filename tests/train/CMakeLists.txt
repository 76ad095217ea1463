braid_test(train SOURCES config_test.cpp epochs_test.cpp five_axes_test.cpp flavours_test.cpp hub_tensor_test.cpp lora_test.cpp trainer_test.cpp DEPENDS braid_train braid_test_helpers)
