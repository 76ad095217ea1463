braid_test(schedule NO_TORCH
  SOURCES check_test.cpp csv_test.cpp draw_test.cpp generators_test.cpp passes_test.cpp simulator_test.cpp
  DEPENDS braid_schedule)
