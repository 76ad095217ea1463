braid_library(launch NO_TORCH SOURCES attempt.cpp launch.cpp process.cpp signals.cpp DEPENDS braid_watch)
