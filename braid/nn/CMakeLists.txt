braid_library(nn SOURCES init.cpp layer.cpp parameter.cpp DEPENDS braid_comm)
