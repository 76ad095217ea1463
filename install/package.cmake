# What `cmake --install`, CPack and pip take: the library with its CMake package, the program, and the manual's files.

include(CMakePackageConfigHelpers)

# braid_install_shared(<target> <folder>) lists the target for copy_libraries.cmake. install(TARGETS) would end the
# built file's RPATH with an empty entry, which makes the loader search the current folder.
macro(braid_install_shared target folder)
  list(APPEND shared_files "$<TARGET_FILE:${target}>")
  list(APPEND shared_folders ${folder})
  list(APPEND shared_paths "$<JOIN:$<TARGET_PROPERTY:${target},BUILD_RPATH>,:>")
endmacro()

braid_install_shared(braid_shared ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY ../include/braid DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# A wheel's LibTorch is the one beside it, wherever the wheel was built.
set(built_with ${LibTorch_PREFIX})
if(BRAID_WHEEL)
  set(built_with "")
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/braid)
configure_package_config_file(braidConfig.cmake.in braidConfig.cmake INSTALL_DESTINATION ${package}
                              PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(braidConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/braidConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/braidConfigVersion.cmake
              ../cmake/FindLibTorch.cmake DESTINATION ${package})

if(BRAID_CLI)
  add_library(braid_program MODULE)
  braid_link_shared(braid_program lib/braid $ORIGIN)
  target_link_libraries(braid_program PRIVATE braid_commands)
  braid_install_shared(braid_program lib/braid)
  if(TARGET braid_tables)
    braid_install_shared(braid_tables lib/braid)
  endif()

  add_executable(braid_starter starter.cpp)
  set_target_properties(braid_starter PROPERTIES OUTPUT_NAME braid RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_definitions(braid_starter PRIVATE "BRAID_BUILT_WITH=\"${built_with}\"")
  target_compile_options(braid_starter PRIVATE -fno-exceptions)
  target_link_options(braid_starter PRIVATE LINKER:--as-needed)
  target_link_libraries(braid_starter PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS braid_starter DESTINATION bin)
  # So that whatever has built the program has built all that is installed.
  add_dependencies(braid_cli braid_shared braid_program braid_starter)
endif()

find_program(BRAID_OBJDUMP NAMES objdump ${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu-objdump llvm-objdump)
mark_as_advanced(BRAID_OBJDUMP)
install(CODE "
  set(files \"${shared_files}\")
  set(folders \"${shared_folders}\")
  set(paths [[${shared_paths}]])
  set(has_starter ${BRAID_CLI})
  set(CMAKE_GET_RUNTIME_DEPENDENCIES_COMMAND \"${BRAID_OBJDUMP}\")")
install(SCRIPT copy_libraries.cmake)

# A copy of this folder is a place in which the manual's commands run as they are written.
set(share ${CMAKE_INSTALL_DATADIR}/braid)
install(DIRECTORY ../configs ../docs ../examples DESTINATION ${share} PATTERN __pycache__ EXCLUDE)
install(PROGRAMS ../scripts/make_chats.py DESTINATION ${share}/scripts)
install(FILES ../README.md ../CHANGELOG.md DESTINATION ${share})
