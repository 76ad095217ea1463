# ./run bench builds this target, which stands for every program in this folder.
function(braid_gather_benchmarks)
  get_directory_property(programs BUILDSYSTEM_TARGETS)
  add_custom_target(braid_benchmarks DEPENDS ${programs})
endfunction()
cmake_language(DEFER CALL braid_gather_benchmarks)

if(BRAID_CLI)
  braid_program(kernels_bench SOURCES kernels.cpp DEPENDS braid_models)
endif()
