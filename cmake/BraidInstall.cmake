# What `cmake --install` and CPack take: the library with its CMake package, and the program.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The installed braid::braid leaves out the trainer's parts, and so the libraries that only they need.
list(TRANSFORM library_folders PREPEND braid_ OUTPUT_VARIABLE libraries)
add_library(braid_package INTERFACE)
target_link_libraries(braid_package INTERFACE ${libraries})
set_target_properties(braid_package PROPERTIES EXPORT_NAME braid)
install(TARGETS braid_package ${libraries} EXPORT braidTargets)
install(DIRECTORY include/braid DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/braid)
get_filename_component(torch_root ${LibTorch_INCLUDE_DIR} DIRECTORY)
get_filename_component(icu_root ${ICU_INCLUDE_DIR} DIRECTORY)
string(REGEX MATCH "^[0-9]+" icu_version ${ICU_VERSION})
configure_package_config_file(cmake/braidConfig.cmake.in braidConfig.cmake INSTALL_DESTINATION ${package})
write_basic_package_version_file(braidConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT braidTargets NAMESPACE braid:: DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/braidConfig.cmake ${PROJECT_BINARY_DIR}/braidConfigVersion.cmake
              cmake/FindLibTorch.cmake DESTINATION ${package})

if(BRAID_CLI)
  # It looks for its shared libraries beside itself, and then where they were when it was built.
  set(places $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
  foreach(library IN ITEMS ${LibTorch_torch_cpu_LIBRARY} ${LibTorch_cudart_LIBRARY} ${LibTorch_nvrtc_LIBRARIES}
                           ${onig_LIBRARY} ${zstd_LIBRARY} ${ICU_UC_LIBRARIES})
    get_filename_component(place ${library} DIRECTORY)
    list(APPEND places ${place})
  endforeach()
  set_target_properties(braid_cli PROPERTIES INSTALL_RPATH "${places}" INSTALL_RPATH_USE_LINK_PATH ON)
  # Otherwise CMake reserves room for that list with empty entries, which make the loader search the current folder.
  set_target_properties(braid_cli PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS braid_cli)
  if(TARGET braid_tables)
    cmake_path(GET CMAKE_INSTALL_BINDIR PARENT_PATH beside_bin)
    cmake_path(APPEND beside_bin lib/braid)
    install(TARGETS braid_tables LIBRARY DESTINATION ${beside_bin})
  endif()
  install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/braid PATTERN quickstart.toml EXCLUDE)
endif()
install(DIRECTORY docs examples configs DESTINATION ${CMAKE_INSTALL_DOCDIR} PATTERN CMakeLists.txt EXCLUDE)
install(FILES README.md DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME braid-${PROJECT_VERSION}-torch${LibTorch_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
