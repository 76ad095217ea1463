# An object library, so that its definitions come before those of the library's source for CUDA. Every operator of a
# test runs through the mock, which is therefore optimised.
add_library(braid_mock OBJECT cuda_operators.cpp cycle_search.cpp device.cpp kernels.cpp machine.cpp memory.cpp
                              nccl.cpp operators.cpp ranks.cpp waits.cpp)
if(NOT BRAID_SANITIZE)
  target_compile_options(braid_mock PRIVATE -O2)
endif()
# As nvcc compiles the kernels.
target_compile_options(braid_mock PRIVATE -ffp-contract=off)
target_link_libraries(braid_mock PUBLIC braid_autograd braid_comm braid_test_helpers ${CMAKE_DL_LIBS})
target_link_options(braid_mock INTERFACE LINKER:--wrap=_ZNK5braid6Future4waitEv)
braid_use_torch(braid_mock braid_pch)
