braid_library(checkpoint SOURCES checkpoint.cpp checkpoints.cpp manifest.cpp safetensors.cpp save.cpp state.cpp store.cpp
              DEPENDS braid_optim)
