# The shared library, which holds every folder of the library and hides the small libraries that they need.

include(GNUInstallDirs)
option(BRAID_WHEEL "Install into a folder beside PyTorch's, as the build for pip does" OFF)
mark_as_advanced(BRAID_WHEEL)

set(CMAKE_UNITY_BUILD OFF)
set(reinstall "build braid again against this one")
if(BRAID_WHEEL)
  set(reinstall "build braid again from its folder or URL: `pip install --no-build-isolation --no-cache-dir SOURCE`")
endif()
add_compile_definitions(BRAID_LIBTORCH="${LibTorch_VERSION}" "BRAID_REINSTALL=\"${reinstall}\"")

# braid_link_shared(<target> <folder> <path>...) is braid_make_relocatable for braid's own code.
function(braid_link_shared target)
  braid_make_relocatable(${target} ${ARGN})
  target_sources(${target} PRIVATE older_libstdcxx.cpp)
  target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endfunction()

add_library(braid_version_check SHARED EXCLUDE_FROM_ALL version_check.cpp)
braid_make_relocatable(braid_version_check lib/braid $ORIGIN)
target_compile_options(braid_version_check PRIVATE -fno-sanitize=all -fno-stack-protector -fno-exceptions)
target_link_options(braid_version_check PRIVATE LINKER:-z,now)

# From the installed libbraid.so to the libraries in lib/braid/ and, in a wheel, to LibTorch's.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR} OUTPUT_VARIABLE to_prefix)
cmake_path(SET to_private NORMALIZE ${to_prefix}/lib/braid)
set(paths $ORIGIN/${to_private})
if(BRAID_WHEEL)
  foreach(folder torch/lib nvidia/cu13/lib nvidia/cuda_runtime/lib)
    list(APPEND paths $ORIGIN/${to_prefix}/../${folder})
  endforeach()
endif()

add_library(braid_shared SHARED)
set_target_properties(braid_shared PROPERTIES OUTPUT_NAME braid EXCLUDE_FROM_ALL $<NOT:$<BOOL:${BRAID_INSTALL}>>)
braid_link_shared(braid_shared lib ${paths})
foreach(folder IN LISTS library_folders)
  target_sources(braid_shared PRIVATE $<TARGET_OBJECTS:braid_${folder}>)
  target_link_libraries(braid_shared PRIVATE braid_${folder})
endforeach()
target_link_libraries(braid_shared PRIVATE -Wl,--push-state,--no-as-needed braid_version_check -Wl,--pop-state)

add_library(braid_c INTERFACE)
add_library(braid::c ALIAS braid_c)
target_include_directories(braid_c INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(braid_c INTERFACE braid_shared LibTorch::runtime)

if(BRAID_INSTALL)
  include(package.cmake)
endif()
