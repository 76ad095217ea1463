braid_library(ops SOURCES dispatch.cpp ops.cpp plain.cpp rope_table.cpp DEPENDS braid_base)
