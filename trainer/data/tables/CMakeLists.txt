# The module that reads tables. It alone links Apache Arrow, and the program loads it when it meets a table.

set(module "")
if(BRAID_ARROW)
  # Arrow's C++ interface changes between versions, and an unknown one must not break the build.
  find_package(ApacheArrow 25...<28)
  if(NOT ApacheArrow_FOUND)
    message(WARNING "This braid will refuse Parquet, Arrow and CSV files. They need Apache Arrow 25 to 27: conda's "
                    "libparquet, or the folder of PyPI's pyarrow as ApacheArrow_ROOT. -DBRAID_ARROW=OFF does without.")
  endif()
endif()

if(BRAID_ARROW AND ApacheArrow_FOUND)
  add_library(braid_tables MODULE columnar.cpp csv.cpp csv_header.cpp csv_row.cpp json_row.cpp module.cpp)
  target_include_directories(braid_tables PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(braid_tables PRIVATE ApacheArrow::parquet LibTorch::fmt)
  cmake_path(GET ApacheArrow_arrow_LIBRARY PARENT_PATH arrow_folder)
  # The module looks for its shared libraries in the prefix's lib/, and then where they were when it was built.
  set_target_properties(braid_tables PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/braid
                                                INSTALL_RPATH "$ORIGIN/..;${arrow_folder}" BUILD_WITH_INSTALL_RPATH ON)
  add_dependencies(braid_data braid_tables)
  set(module ../lib/braid/libbraid_tables.so)
endif()
target_compile_definitions(braid_data PRIVATE BRAID_TABLES_MODULE="${module}")
