# Runs during installation. Installs each of `files` into its entry of `folders` with its entry of `paths` as RPATH, and
# copies into lib/braid/ every shared library that the files need, other than LibTorch's, CUDA's and the C library's.

if(POLICY CMP0207)
  cmake_policy(SET CMP0207 NEW)
endif()

set(system "ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|gcc_s|asan|tsan|ubsan)")
set(libtorch "lib(torch.*|c10.*|cudart|g?omp)")
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${files} RESOLVED_DEPENDENCIES_VAR needed CONFLICTING_DEPENDENCIES_PREFIX several
     PRE_EXCLUDE_REGEXES "^(${system}|${libtorch})\\.so"
     # A system's C++ library is on every system that is as new. conda's is newer, and conda's Arrow needs it.
     POST_EXCLUDE_REGEXES "^(/usr)?/lib.*/libstdc\\+\\+\\.so")
foreach(name IN LISTS several_FILENAMES)
  # The copy that an RPATH leads to is the one that the loader takes, since braid's own files are loaded first.
  set(private ${several_${name}})
  list(FILTER private EXCLUDE REGEX "^(/usr)?/lib")
  list(APPEND private ${several_${name}})
  list(GET private 0 library)
  list(APPEND needed ${library})
endforeach()

# A wheel can hold no links, so each library is one file, with the name by which it is needed.
function(braid_copy library folder)
  cmake_path(GET library FILENAME name)
  file(REAL_PATH ${library} library)
  cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
  file(INSTALL ${library} DESTINATION ${folder} RENAME ${name})
  set(CMAKE_INSTALL_MANIFEST_FILES ${CMAKE_INSTALL_MANIFEST_FILES} PARENT_SCOPE)
  set(copy $ENV{DESTDIR}${folder}/${name} PARENT_SCOPE)
endfunction()

foreach(library IN LISTS needed)
  braid_copy(${library} lib/braid)
  if(library MATCHES "libbraid_version_check")
    file(RPATH_REMOVE FILE ${copy})
  endif()
endforeach()
foreach(library folder path IN ZIP_LISTS files folders paths)
  braid_copy(${library} ${folder})
  file(RPATH_SET FILE ${copy} NEW_RPATH ${path})
endforeach()
if(has_starter) # conda's compiler gives every program the RPATH of its environment.
  file(RPATH_REMOVE FILE $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/braid)
endif()
