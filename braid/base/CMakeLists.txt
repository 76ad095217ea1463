braid_library(base NO_TORCH SOURCES choices.cpp files.cpp)
