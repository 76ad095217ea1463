# Finds LibTorch: an unpacked LibTorch archive, the torch folder of a Python installation, or a conda environment.
# LibTorch's own TorchConfig.cmake demands a CUDA toolkit whenever the build has CUDA in it, which a user of its CPU
# half need not have.
#
# Sets LibTorch_PREFIX, the folder that holds include/ and lib/. Defines LibTorch::torch, LibTorch::fmt for the copy of
# fmt that comes with it, and LibTorch::runtime, which has only the libraries and so suits C too. With
# LibTorch_WITH_CUDA, also LibTorch::cuda and LibTorch::cuda_runtime; if its value is RUNTIME, only the latter.

# libtorch_find_among(<folder>...) sets LibTorch_PREFIX, unless it is set, to the first folder that holds a LibTorch.
# torch.utils.cmake_prefix_path and Torch_DIR name folders below that one.
function(libtorch_find_among)
  foreach(folder IN LISTS ARGN)
    string(REGEX REPLACE "/share/cmake(/Torch)?/*$" "" folder "${folder}")
    if(NOT LibTorch_PREFIX AND EXISTS "${folder}/lib/libtorch_cpu.so")
      # conda's torch folder holds only links into the environment.
      file(REAL_PATH "${folder}/lib/libtorch_cpu.so" library)
      cmake_path(SET prefix NORMALIZE "${library}/../..")
      if(NOT EXISTS "${prefix}include/torch")
        set(prefix "${folder}")
      endif()
      get_filename_component(LibTorch_PREFIX "${prefix}" ABSOLUTE)
    endif()
  endforeach()
  set(LibTorch_PREFIX "${LibTorch_PREFIX}" PARENT_SCOPE)
endfunction()

function(libtorch_find_prefix)
  set(LibTorch_PREFIX "")
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST prefixes)
  # A LibTorch that the user has named is never passed over for another.
  if(TORCH_INSTALL_PREFIX) # The project has called find_package(Torch).
    libtorch_find_among(${TORCH_INSTALL_PREFIX})
  elseif(LibTorch_ROOT)
    libtorch_find_among(${LibTorch_ROOT})
  elseif(NOT "$ENV{LibTorch_ROOT}" STREQUAL "")
    libtorch_find_among($ENV{LibTorch_ROOT})
  else()
    libtorch_find_among(${Torch_DIR} ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ${prefixes} ${LibTorch_FALLBACK_ROOTS})
    if(NOT LibTorch_PREFIX)
      execute_process(
        COMMAND python3 -c "import sys; del sys.path[0]; import importlib.util as u; print(u.find_spec('torch').origin)"
        OUTPUT_VARIABLE module ERROR_QUIET)
      cmake_path(GET module PARENT_PATH module)
      libtorch_find_among(${module} $ENV{CONDA_PREFIX} ${CMAKE_SYSTEM_PREFIX_PATH})
    endif()
  endif()
  set(LibTorch_PREFIX "${LibTorch_PREFIX}" PARENT_SCOPE)
endfunction()
libtorch_find_prefix()

function(libtorch_read_version)
  set(header ${LibTorch_PREFIX}/include/torch/headeronly/version.h)
  if(NOT EXISTS ${header})
    set(header ${LibTorch_PREFIX}/include/torch/csrc/api/include/torch/version.h)
  endif()
  if(LibTorch_PREFIX AND EXISTS ${header})
    file(READ ${header} text)
    string(REGEX MATCH "TORCH_VERSION[ \\\\\n]+\"([0-9.]+)" text "${text}")
    set(LibTorch_VERSION ${CMAKE_MATCH_1} PARENT_SCOPE)
    set(LibTorch_INCLUDE_DIR ${LibTorch_PREFIX}/include PARENT_SCOPE)
  endif()
endfunction()
libtorch_read_version()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_PREFIX LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Set LibTorch_ROOT to the folder that holds LibTorch's include/ and lib/, or activate a \
Python environment that has torch.")

# libtorch_link_always(<target> <library>...) links libraries even if the program uses none of their symbols itself. The
# loader follows a program's RUNPATH only for the libraries that the program names, and not for those of libbraid.so.
function(libtorch_link_always target)
  list(JOIN ARGN , libraries)
  # CMake passes a flag to the shell as it is, and adds to the RUNPATH only for the plain paths.
  target_link_libraries(${target} INTERFACE "-Wl,--push-state,--no-as-needed,\"${libraries}\",--pop-state" ${ARGN})
endfunction()

function(libtorch_define_targets libraries)
  # The C++ library comes first, since PyPI's torch 2.11 exports a copy of std::filesystem whose remove_all crashes.
  # conda's LibTorch needs the one beside it, which is newer than most compilers'.
  set(standard_library -l:libstdc++.so.6)
  if(EXISTS ${libraries}/libstdc++.so.6)
    set(standard_library ${libraries}/libstdc++.so.6)
  endif()
  add_library(LibTorch::runtime INTERFACE IMPORTED)
  target_link_options(LibTorch::runtime INTERFACE "LINKER:--push-state,--no-as-needed,${standard_library},--pop-state")
  libtorch_link_always(LibTorch::runtime ${libraries}/libtorch.so ${libraries}/libtorch_cpu.so ${libraries}/libc10.so)
  # GNU's linker would check PyPI's torch against a CUDA toolkit's older NCCL, if that is in LD_LIBRARY_PATH or if
  # find_package(Torch) has added it, though the loader takes the one beside torch.
  file(GLOB beside ${libraries}/../../nvidia/*/lib)
  list(TRANSFORM beside PREPEND LINKER:-rpath-link,)
  target_link_options(LibTorch::runtime INTERFACE ${beside})

  add_library(LibTorch::fmt INTERFACE IMPORTED)
  target_include_directories(LibTorch::fmt INTERFACE ${LibTorch_INCLUDE_DIR})
  # conda's LibTorch comes with fmt compiled, which saves seconds on each source. The others have only its headers.
  if(EXISTS ${libraries}/libfmt.so)
    target_link_libraries(LibTorch::fmt INTERFACE ${libraries}/libfmt.so)
  else()
    target_compile_definitions(LibTorch::fmt INTERFACE FMT_HEADER_ONLY)
  endif()

  add_library(LibTorch::torch INTERFACE IMPORTED)
  target_include_directories(LibTorch::torch INTERFACE ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_compile_definitions(LibTorch::torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_link_libraries(LibTorch::torch INTERFACE LibTorch::runtime LibTorch::fmt)
  # at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP.
  if(CMAKE_CXX_COMPILER_LOADED)
    # Where LibTorch brings its own copy of GNU's runtime, a program must use that same one.
    if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
      find_library(OpenMP_gomp_LIBRARY libgomp.so.1 PATHS ${libraries} NO_DEFAULT_PATH)
    endif()
    find_package(OpenMP REQUIRED COMPONENTS CXX)
    target_link_libraries(LibTorch::torch INTERFACE OpenMP::OpenMP_CXX)
  endif()
endfunction()

# PyPI's torch has CUDA's headers and libraries in the packages beside it. CUDAToolkit_ROOT and NCCL_ROOT name others.
function(libtorch_define_cuda libraries)
  if(NOT EXISTS ${libraries}/libtorch_cuda.so)
    message(FATAL_ERROR "braid with GPU support needs a LibTorch with CUDA, but ${LibTorch_PREFIX} has none. "
                        "Set LibTorch_ROOT to one that has, or build braid with -DBRAID_CUDA=OFF.")
  endif()
  cmake_path(GET LibTorch_PREFIX PARENT_PATH packages)
  file(GLOB beside ${packages}/nvidia/* ${packages}/triton/backends/nvidia)
  set(places ${CUDAToolkit_ROOT} ${NCCL_ROOT} ${beside} ${LibTorch_PREFIX} /usr/local/cuda)
  find_library(LibTorch_cudart_LIBRARY NAMES cudart libcudart.so.13 libcudart.so.12 NAMES_PER_DIR HINTS ${places}
               PATH_SUFFIXES lib lib64 REQUIRED)
  add_library(LibTorch::cuda_runtime INTERFACE IMPORTED)
  libtorch_link_always(LibTorch::cuda_runtime ${libraries}/libtorch_cuda.so ${libraries}/libc10_cuda.so
                       ${LibTorch_cudart_LIBRARY})
  if(LibTorch_WITH_CUDA STREQUAL RUNTIME)
    return()
  endif()

  add_library(LibTorch::cuda INTERFACE IMPORTED)
  target_link_libraries(LibTorch::cuda INTERFACE LibTorch::torch LibTorch::cuda_runtime)
  foreach(header cuda_runtime_api.h crt/host_defines.h cublas_v2.h cusparse.h cusolverDn.h nccl.h)
    string(MAKE_C_IDENTIFIER LibTorch_${header} found)
    find_path(${found} ${header} HINTS ${places} PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
    if(NOT ${found})
      message(FATAL_ERROR "GPU support needs CUDA's header ${header}, which did not come with ${LibTorch_PREFIX}. "
                          "Set CUDAToolkit_ROOT or NCCL_ROOT to where it is, or build with -DBRAID_CUDA=OFF.")
    endif()
    target_include_directories(LibTorch::cuda INTERFACE ${${found}})
  endforeach()
endfunction()

if(LibTorch_FOUND AND NOT TARGET LibTorch::torch)
  libtorch_define_targets(${LibTorch_PREFIX}/lib)
endif()
if(LibTorch_FOUND AND LibTorch_WITH_CUDA AND NOT TARGET LibTorch::cuda_runtime)
  libtorch_define_cuda(${LibTorch_PREFIX}/lib)
endif()
