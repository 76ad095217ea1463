braid_library(watch NO_TORCH SOURCES inquiry.cpp monitor.cpp record.cpp reports.cpp wire.cpp DEPENDS braid_base)
