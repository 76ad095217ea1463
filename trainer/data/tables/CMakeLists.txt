# The module that reads tables. It alone links Apache Arrow, and the program loads it when it meets a table.

set(module "")
if(BRAID_ARROW)
  find_package(ApacheArrow ${arrow_versions})
  if(NOT ApacheArrow_FOUND)
    message(${missing_feature}
            "This braid will refuse Parquet, Arrow and CSV files. They need Apache Arrow 25 to 27: conda's libparquet, "
            "or the folder of PyPI's pyarrow as ApacheArrow_ROOT. -DBRAID_ARROW=OFF does without.")
  endif()
endif()

if(BRAID_ARROW AND ApacheArrow_FOUND)
  add_library(braid_tables MODULE columnar.cpp csv.cpp csv_header.cpp csv_row.cpp json_row.cpp module.cpp)
  target_include_directories(braid_tables PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(braid_tables PRIVATE ${ApacheArrow_parquet_LIBRARY} ${ApacheArrow_arrow_LIBRARY} LibTorch::fmt)
  target_include_directories(braid_tables SYSTEM PRIVATE ${ApacheArrow_INCLUDE_DIR})
  target_compile_options(braid_tables PRIVATE ${fuzz_coverage})
  braid_make_relocatable(braid_tables lib/braid $ORIGIN)
  add_dependencies(braid_data braid_tables)
  set(module ../lib/braid/libbraid_tables.so)
endif()
target_compile_definitions(braid_data PRIVATE BRAID_TABLES_MODULE="${module}")
