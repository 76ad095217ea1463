find_package(nlohmann_json REQUIRED)

braid_library(checkpoint SOURCES json.cpp safetensors.cpp DEPENDS braid_nn PRIVATE nlohmann_json::nlohmann_json)
