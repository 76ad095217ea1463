braid_library(
  pipeline
  SOURCES batch.cpp channel.cpp pipeline.cpp runtime.cpp split.cpp stage.cpp ties.cpp
  DEPENDS braid_nn braid_schedule)
