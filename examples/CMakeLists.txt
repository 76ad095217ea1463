foreach(example ddp hsdp pipeline_manual pipeline_tracer tensor_parallel three_axes)
  braid_program(example_${example} SOURCES ${example}.cpp DEPENDS braid::braid)
endforeach()
