# Finds Apache Arrow's C++ libraries with Parquet, in an installation such as conda's, or in the folder of PyPI's pyarrow,
# which has no CMake package and only versioned names. Caches nothing, so that it can
# be asked again with another ApacheArrow_ROOT.

find_path(ApacheArrow_INCLUDE_DIR parquet/arrow/reader.h PATH_SUFFIXES include NO_CACHE)
if(EXISTS ${ApacheArrow_INCLUDE_DIR}/arrow/util/config.h)
  file(READ ${ApacheArrow_INCLUDE_DIR}/arrow/util/config.h config)
  string(REGEX REPLACE ".*ARROW_VERSION_STRING \"([0-9.]+).*" "\\1" ApacheArrow_VERSION "${config}")
  string(REGEX REPLACE ".*ARROW_SO_VERSION \"([0-9]+).*" "\\1" so_version "${config}")
  foreach(name arrow parquet)
    find_library(ApacheArrow_${name}_LIBRARY lib${name}.so.${so_version} HINTS ${ApacheArrow_INCLUDE_DIR}/..
                 PATH_SUFFIXES lib NO_CACHE)
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(ApacheArrow VERSION_VAR ApacheArrow_VERSION HANDLE_VERSION_RANGE
  REQUIRED_VARS ApacheArrow_arrow_LIBRARY ApacheArrow_parquet_LIBRARY ApacheArrow_INCLUDE_DIR)
