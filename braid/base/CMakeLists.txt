braid_library(base NO_TORCH SOURCES choices.cpp cores.cpp files.cpp mapped_file.cpp)
