braid_library(launch NO_TORCH
              SOURCES attempt.cpp failure.cpp fork_ranks.cpp last_work.cpp launch.cpp process.cpp program.cpp signals.cpp
              DEPENDS braid_monitor)
