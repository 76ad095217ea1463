# Finds LibTorch under LibTorch_ROOT or CMAKE_PREFIX_PATH: a conda environment, an unpacked LibTorch archive, or the
# torch folder of a Python installation. LibTorch's own TorchConfig.cmake demands a CUDA toolkit whenever the build
# has CUDA in it, which a user of its CPU half need not have.
#
# Defines LibTorch::torch, and LibTorch::fmt for the copy of fmt that comes with it. With LibTorch_WITH_CUDA, also
# LibTorch::cuda.

# TORCH_INSTALL_PREFIX is set if the project has found Torch itself.
set(LibTorch_PLACES HINTS ${TORCH_INSTALL_PREFIX} PATHS ${LibTorch_FALLBACK_ROOT} PATH_SUFFIXES include lib)
find_path(LibTorch_INCLUDE_DIR torch/csrc/api/include/torch/torch.h ${LibTorch_PLACES})
foreach(name torch torch_cpu c10)
  find_library(LibTorch_${name}_LIBRARY ${name} ${LibTorch_PLACES})
endforeach()

if(LibTorch_INCLUDE_DIR)
  file(GLOB headers ${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h
       ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include/torch/version.h)
  foreach(header IN LISTS headers)
    file(READ ${header} text)
    if(text MATCHES "TORCH_VERSION[ \\\\\n]+\"([0-9.]+)")
      set(LibTorch_VERSION ${CMAKE_MATCH_1})
    endif()
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_torch_LIBRARY LibTorch_torch_cpu_LIBRARY LibTorch_c10_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Set LibTorch_ROOT to the folder that holds LibTorch's include/ and lib/, or use ./run.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::torch)
  add_library(LibTorch::fmt INTERFACE IMPORTED)
  target_include_directories(LibTorch::fmt INTERFACE ${LibTorch_INCLUDE_DIR})
  # conda's LibTorch comes with fmt compiled, which saves seconds on each source. The others have only its headers.
  find_library(LibTorch_fmt_LIBRARY libfmt.so PATHS ${LibTorch_INCLUDE_DIR}/.. ${LibTorch_FALLBACK_ROOT}
               PATH_SUFFIXES lib NO_DEFAULT_PATH)
  if(LibTorch_fmt_LIBRARY)
    target_link_libraries(LibTorch::fmt INTERFACE ${LibTorch_fmt_LIBRARY})
  else()
    target_compile_definitions(LibTorch::fmt INTERFACE FMT_HEADER_ONLY)
  endif()

  # at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP.
  # Where LibTorch brings its own copy of GNU's runtime, a program must use that same one.
  get_filename_component(libraries ${LibTorch_torch_cpu_LIBRARY} DIRECTORY)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    find_library(OpenMP_gomp_LIBRARY libgomp.so.1 PATHS ${libraries} NO_DEFAULT_PATH)
  endif()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  add_library(LibTorch::torch INTERFACE IMPORTED)
  target_include_directories(LibTorch::torch INTERFACE ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_compile_definitions(LibTorch::torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_link_libraries(LibTorch::torch INTERFACE ${LibTorch_torch_LIBRARY} ${LibTorch_torch_cpu_LIBRARY}
                                                  ${LibTorch_c10_LIBRARY} LibTorch::fmt OpenMP::OpenMP_CXX)
  # PyPI's torch 2.11 exports a copy of std::filesystem whose remove_all crashes, so the real one must be found first.
  target_link_options(LibTorch::torch INTERFACE LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
endif()

# Nothing is compiled for the GPU, so this takes only headers and libraries. PyPI's torch has those in the packages
# beside it; CUDAToolkit_ROOT and NCCL_ROOT name others.
if(LibTorch_FOUND AND LibTorch_WITH_CUDA AND NOT TARGET LibTorch::cuda)
  get_filename_component(libraries ${LibTorch_torch_cpu_LIBRARY} DIRECTORY)
  file(GLOB beside ${libraries}/../../nvidia/* ${libraries}/../../triton/backends/nvidia)
  set(places ${CUDAToolkit_ROOT} ${NCCL_ROOT} ${beside} /usr/local/cuda)
  add_library(LibTorch::cuda INTERFACE IMPORTED)
  foreach(header cuda_runtime_api.h crt/host_defines.h cublas_v2.h cusparse.h cusolverDn.h nccl.h)
    string(MAKE_C_IDENTIFIER LibTorch_${header} found)
    find_path(${found} ${header} HINTS ${places} PATH_SUFFIXES include REQUIRED)
    target_include_directories(LibTorch::cuda INTERFACE ${${found}})
  endforeach()
  find_library(LibTorch_cudart_LIBRARY NAMES cudart libcudart.so.13 libcudart.so.12 NAMES_PER_DIR HINTS ${places}
               PATH_SUFFIXES lib lib64 REQUIRED)
  foreach(name torch_cuda c10_cuda)
    find_library(LibTorch_${name}_LIBRARY ${name} PATHS ${libraries} NO_DEFAULT_PATH REQUIRED)
  endforeach()
  target_link_libraries(LibTorch::cuda INTERFACE ${LibTorch_torch_cuda_LIBRARY} ${LibTorch_c10_cuda_LIBRARY}
                                                 ${LibTorch_cudart_LIBRARY} LibTorch::torch)
  # PyPI's NVRTC opens this library by its name alone, and finds it only if it is loaded already, as it is in Python.
  get_filename_component(nvidia ${libraries}/../../nvidia ABSOLUTE)
  file(GLOB LibTorch_nvrtc_LIBRARIES ${nvidia}/*/lib/libnvrtc-builtins.so.*)
  if(LibTorch_nvrtc_LIBRARIES)
    target_link_libraries(LibTorch::cuda INTERFACE -Wl,--push-state,--no-as-needed ${LibTorch_nvrtc_LIBRARIES}
                                                   -Wl,--pop-state)
  endif()
endif()
