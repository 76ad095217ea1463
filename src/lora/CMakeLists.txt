braid_library(lora SOURCES adapted_linear.cpp interception.cpp lora.cpp DEPENDS braid_models)
