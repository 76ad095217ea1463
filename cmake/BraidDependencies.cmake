# The small libraries that braid needs. scripts/fetch.sh gets those that the machine lacks into the build folder.

# Each row has a header by which the library is known, its package on conda-forge, and its package in Debian.
set(small_libraries
    "hwy/per_target.h libhwy libhwy-dev"
    "nlohmann/json.hpp nlohmann_json nlohmann-json3-dev"
    "unicode/ucnv.h icu libicu-dev"
    "xxhash.h xxhash libxxhash-dev")
if(BRAID_CLI)
  list(APPEND small_libraries
       "CLI/CLI.hpp cli11 libcli11-dev"
       "curl/curl.h libcurl libcurl4-openssl-dev"
       "oniguruma.h oniguruma libonig-dev"
       "openssl/evp.h openssl libssl-dev"
       "simdjson.h simdjson libsimdjson-dev"
       "toml++/toml.h tomlplusplus libtomlplusplus-dev"
       "yaml-cpp/yaml.h yaml-cpp libyaml-cpp-dev"
       "zlib.h zlib zlib1g-dev"
       "zstd.h zstd libzstd-dev")
endif()
if(BRAID_TESTS)
  list(APPEND small_libraries "gtest/gtest.h gtest libgmock-dev,libgtest-dev")
endif()

# braid_fetch(<kind> <folder> <argument>...) is a failure only once find_package misses something.
function(braid_fetch kind folder)
  execute_process(COMMAND bash ${PROJECT_SOURCE_DIR}/scripts/fetch.sh ${kind} ${folder} ${ARGN} RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(WARNING "braid could not fetch ${kind} ${ARGN}. Install that yourself; -DBRAID_FETCH=OFF skips this attempt.")
  endif()
endfunction()

function(braid_fetch_missing folder)
  foreach(row IN LISTS small_libraries)
    string(REPLACE " " ";" row ${row})
    list(POP_FRONT row header conda debian)
    unset(braid_found_header)
    find_path(braid_found_header ${header} NO_CACHE)
    if(NOT braid_found_header OR (BRAID_FETCH STREQUAL ALWAYS AND NOT EXISTS ${LibTorch_INCLUDE_DIR}/${header}))
      list(APPEND missing ${conda}:${debian})
    endif()
  endforeach()
  if(missing)
    braid_fetch(libraries ${folder}/libraries ${missing})
    list(INSERT CMAKE_PREFIX_PATH 1 ${folder}/libraries ${folder}/libraries/usr)
    set(CMAKE_PREFIX_PATH ${CMAKE_PREFIX_PATH} PARENT_SCOPE)
  endif()

  if(BRAID_CLI AND BRAID_ARROW AND NOT ApacheArrow_ROOT)
    find_package(ApacheArrow ${arrow_versions} QUIET)
    if(NOT ApacheArrow_FOUND OR BRAID_FETCH STREQUAL ALWAYS)
      braid_fetch(pyarrow ${folder}/arrow)
      set(ApacheArrow_ROOT ${folder}/arrow/pyarrow PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Arrow's C++ interface changes between versions, and an unknown one must not break the build.
set(arrow_versions 25...<28)
# The compiler sees every header of a conda environment that LibTorch is in, so the libraries must come from there too.
list(PREPEND CMAKE_PREFIX_PATH ${LibTorch_PREFIX})
if(BRAID_FETCH)
  braid_fetch_missing(${PROJECT_BINARY_DIR}/fetched)
endif()

find_path(nlohmann_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
find_path(xxhash_INCLUDE_DIR xxhash.h REQUIRED)
add_library(found::headers INTERFACE IMPORTED GLOBAL)
target_include_directories(found::headers INTERFACE ${nlohmann_INCLUDE_DIR} ${xxhash_INCLUDE_DIR})
find_package(ICU REQUIRED COMPONENTS uc GLOBAL)
find_package(hwy 1.0.3 REQUIRED CONFIG)
