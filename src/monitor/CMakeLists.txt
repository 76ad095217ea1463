braid_library(monitor NO_TORCH SOURCES diagnosis.cpp monitor.cpp record.cpp reports.cpp wire.cpp DEPENDS braid_support)
