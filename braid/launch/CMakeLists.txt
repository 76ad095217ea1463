braid_library(launch NO_TORCH SOURCES launch.cpp process.cpp reports.cpp signals.cpp DEPENDS braid_base)
