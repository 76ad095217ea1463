# ./run bench builds this target, which stands for every program in this folder.
function(braid_gather_benchmarks)
  get_directory_property(programs BUILDSYSTEM_TARGETS)
  add_custom_target(braid_benchmarks DEPENDS ${programs})
endfunction()
cmake_language(DEFER CALL braid_gather_benchmarks)

braid_program(bench_collectives SOURCES collectives.cpp DEPENDS braid::braid)
if(BRAID_CLI)
  braid_program(bench_kernels SOURCES kernels.cpp DEPENDS braid::braid)
  braid_program(bench_memory SOURCES memory.cpp DEPENDS braid::braid)
  braid_program(checkpoint_timing SOURCES checkpoint_timing.cpp DEPENDS braid::braid)
endif()
