# Finds nvcc for src/kernels/cuda/launch.cu, and sets why_no_kernels to a clause if this build cannot have those kernels.
# One source needs none of CMake's CUDA language, which a project that fetches braid would have to enable too.

find_program(BRAID_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin
             DOC "The nvcc that compiles braid's kernels for GPUs; OFF builds without them")
set(BRAID_CUDA_ARCHITECTURES 75 80 90 100 CACHE STRING "The compute capabilities for which nvcc compiles the kernels")

set(nvcc_flags -std=c++20 -O3 --fmad=false -Xcompiler -fPIC)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND nvcc_flags -ccbin ${CMAKE_CXX_COMPILER})
endif()

# braid_nvcc_command(<variable> <object> <architecture>...). The first architecture's PTX serves any later GPU. No
# product is fused with a sum unless the source says so, so that the tests' CPU rounds as a GPU does.
function(braid_nvcc_command variable object first)
  set(command ${BRAID_NVCC} ${nvcc_flags} -I${PROJECT_SOURCE_DIR}/src -gencode arch=compute_${first},code=compute_${first})
  foreach(architecture ${first} ${ARGN})
    list(APPEND command -gencode arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  set(${variable} ${command} -c ${PROJECT_SOURCE_DIR}/src/kernels/cuda/launch.cu -o ${object} PARENT_SCOPE)
endfunction()

function(braid_find_why_no_kernels)
  if(NOT BRAID_CUDA)
    set(why_no_kernels "braid was built without BRAID_CUDA=ON" PARENT_SCOPE)
    return()
  endif()
  # The kernels are linked with LibTorch's CUDA runtime. Arguments of more than 4 KB need CUDA 12.1, and sm_100 12.8.
  file(STRINGS ${LibTorch_cuda_runtime_api_h}/cuda_runtime_api.h runtime REGEX "define +CUDART_VERSION")
  string(REGEX MATCH "[0-9]+" runtime "${runtime}")
  math(EXPR major "${runtime} / 1000")
  if(BRAID_NVCC)
    execute_process(COMMAND ${BRAID_NVCC} ${nvcc_flags} -x cu -c /dev/null -o ${PROJECT_BINARY_DIR}/CMakeFiles/nvcc-trial.o
                    RESULT_VARIABLE trial_status OUTPUT_QUIET ERROR_QUIET)
    execute_process(COMMAND ${BRAID_NVCC} --version OUTPUT_VARIABLE version ERROR_QUIET)
    string(REGEX MATCH "release (([0-9]+)\\.[0-9]+)" version "${version}")
  endif()
  if(NOT BRAID_NVCC)
    set(why "braid was built without nvcc")
  elseif(NOT CMAKE_MATCH_2 EQUAL major OR CMAKE_MATCH_1 VERSION_LESS 12.1)
    set(why "braid was built with nvcc ${CMAKE_MATCH_1}")
  elseif(NOT trial_status EQUAL 0)
    set(why "braid was built with an nvcc that does not work with its C++ compiler")
  else()
    if(CMAKE_MATCH_1 VERSION_LESS 12.8)
      list(FILTER BRAID_CUDA_ARCHITECTURES EXCLUDE REGEX "^1[0-9][0-9]")
      set(BRAID_CUDA_ARCHITECTURES ${BRAID_CUDA_ARCHITECTURES} PARENT_SCOPE)
    endif()
    set(why_no_kernels "" PARENT_SCOPE)
    return()
  endif()
  math(EXPR minor "${runtime} % 1000 / 10")
  set(why "${why}. Build again with -DBRAID_NVCC set to the nvcc of LibTorch's CUDA ${major}.${minor}")
  message(WARNING "GPUs will run LibTorch's operators in place of braid's faster kernels, since ${why}")
  set(why_no_kernels "${why}" PARENT_SCOPE)
endfunction()
braid_find_why_no_kernels()
