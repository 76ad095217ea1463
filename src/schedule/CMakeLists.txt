braid_library(schedule NO_TORCH
  SOURCES check.cpp csv.cpp draw.cpp generators.cpp index.cpp looped.cpp passes.cpp play.cpp schedule.cpp simulator.cpp
          v_half.cpp v_phases.cpp
  DEPENDS braid_support)
