braid_library(
  pipeline
  SOURCES balancing.cpp batch.cpp batch_means.cpp channel.cpp ownership.cpp pipeline.cpp runtime.cpp
          script_layers.cpp split.cpp stage.cpp ties.cpp tracer.cpp
          tracer/cuts.cpp tracer/holders.cpp tracer/probe.cpp tracer/recorder.cpp tracer/replay.cpp tracer/signature.cpp
  DEPENDS braid_nn braid_schedule)
