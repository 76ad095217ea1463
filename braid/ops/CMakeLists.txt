braid_library(ops SOURCES dispatch.cpp ops.cpp plain.cpp rope_table.cpp tape.cpp DEPENDS braid_base)
