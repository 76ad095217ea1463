braid_test(pipeline SOURCES cutting_test.cpp losses_test.cpp pipeline_test.cpp tracer_test.cpp
           DEPENDS braid_optim braid_pipeline braid_test_helpers)
