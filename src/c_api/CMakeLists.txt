braid_library(c_api SOURCES collectives.cpp ddp.cpp groups.cpp handles.cpp status.cpp tensors.cpp
              DEPENDS braid_data_parallel)
