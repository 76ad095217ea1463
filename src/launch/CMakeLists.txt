braid_library(launch NO_TORCH SOURCES attempt.cpp failure.cpp launch.cpp process.cpp program.cpp signals.cpp
              DEPENDS braid_monitor)
