braid_library(checkpoint SOURCES checkpoint.cpp checkpoints.cpp excerpts.cpp failure_saver.cpp manifest.cpp
                                 safetensors.cpp save.cpp series.cpp staging.cpp state.cpp store.cpp writers.cpp
              DEPENDS braid_launch braid_optim)
