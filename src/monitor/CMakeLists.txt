braid_library(monitor NO_TORCH SOURCES inquiry.cpp monitor.cpp record.cpp reports.cpp wire.cpp DEPENDS braid_support)
