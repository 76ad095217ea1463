braid_library(report NO_TORCH SOURCES chart.cpp events.cpp expert_loads.cpp page.cpp run.cpp timeline.cpp trace.cpp
              DEPENDS braid_schedule braid_monitor)
