braid_library(schedule NO_TORCH
  SOURCES check.cpp csv.cpp generators.cpp index.cpp passes.cpp play.cpp schedule.cpp simulator.cpp
  DEPENDS braid_base)
