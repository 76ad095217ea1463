# The kinds of target that the tree is made of, and the settings that they share.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_UNITY_BUILD ${BRAID_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# -fPIC on programs too, so that they can share the libraries' precompiled header.
set(CMAKE_CXX_COMPILE_OPTIONS_PIE ${CMAKE_CXX_COMPILE_OPTIONS_PIC})
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${BRAID_WERROR}>:-Werror>)
# Without a timestamp in it, ccache can reuse a precompiled header.
add_compile_options("$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")

if(BRAID_SANITIZE)
  add_compile_options(-fsanitize=${BRAID_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${BRAID_SANITIZE})
  add_compile_definitions(BRAID_SANITIZED)
  if(BRAID_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    set(BRAID_FUZZ ON)
    # The folders that have parsers, and what libFuzzer needs of them. Unlike -fsanitize=fuzzer-no-link, this flag does
    # not have to match the precompiled header's.
    set(fuzzed_folders support monitor schedule checkpoint tokenizer jinja chat download report data train)
    set(fuzz_coverage -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
  endif()
endif()

# A target that does nothing but precompile `headers`, with the flags that `libraries` bring.
function(braid_add_pch_target name headers libraries)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_link_libraries(${name} PRIVATE ${libraries})
  target_precompile_headers(${name} PRIVATE ${headers})
endfunction()

# braid_precompile(<name> [NO_TORCH] [HEADERS ...] [DEPENDS ...]) precompiles the standard library, fmt, nlohmann_json,
# LibTorch and HEADERS. A target that reuses the result must be compiled with the same -O.
function(braid_precompile name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TORCH" "" "HEADERS;DEPENDS")
  set(headers <algorithm> <chrono> <filesystem> <fstream> <functional> <future> <map> <ranges> <set> <span> <thread>
              <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp> ${arg_HEADERS})
  set(libraries LibTorch::fmt Threads::Threads found::headers ${arg_DEPENDS})
  if(NOT arg_NO_TORCH)
    list(APPEND headers <torch/torch.h> <torch/csrc/autograd/engine.h>)
    list(APPEND libraries LibTorch::torch)
  endif()
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    braid_add_pch_target(${name} "${headers}" "${libraries}")
  else()
    # clang leaves the virtual functions of class templates out of a precompiled header, and each source then spends
    # seconds on those of torch::nn. A second precompiled header, which includes the first, instantiates them for all.
    braid_add_pch_target(${name}_base "${headers}" "${libraries}")
    braid_add_pch_target(${name} ${PROJECT_SOURCE_DIR}/cmake/instantiations.h "${libraries}")
    set(base ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${name}_base.dir/cmake_pch.hxx.pch)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${name}.dir/cmake_pch.hxx.cxx)
    set_source_files_properties(${source} PROPERTIES COMPILE_FLAGS "-Xclang -include-pch -Xclang \"${base}\""
                                                     OBJECT_DEPENDS ${base})
  endif()
  add_dependencies(braid_precompiled_headers ${name})
endfunction()
add_custom_target(braid_precompiled_headers)
braid_precompile(braid_pch)
braid_precompile(braid_no_torch_pch NO_TORCH)

function(braid_use_pch target pch)
  target_link_libraries(${target} PRIVATE found::headers)
  target_precompile_headers(${target} REUSE_FROM ${pch})
endfunction()

function(braid_use_torch target pch)
  target_link_libraries(${target} PUBLIC LibTorch::torch)
  braid_use_pch(${target} ${pch})
endfunction()

# The include folder of the trainer and the program. It holds only a link to src/support, so they cannot include any
# other private header of the library.
set(support_only ${PROJECT_BINARY_DIR}/support-only)
file(MAKE_DIRECTORY ${support_only})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/support ${support_only}/support SYMBOLIC)

# braid_library(<folder> [NO_TORCH] SOURCES ... [DEPENDS <public>...] [PRIVATE <private>...]) makes braid_<folder>.
function(braid_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TORCH" "" "SOURCES;DEPENDS;PRIVATE")
  add_library(braid_${folder} STATIC ${arg_SOURCES})
  set(private_headers ${support_only})
  if(folder IN_LIST library_folders)
    set(private_headers ${PROJECT_SOURCE_DIR}/src)
  endif()
  target_include_directories(braid_${folder} PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE ${private_headers})
  target_compile_features(braid_${folder} PUBLIC cxx_std_20)
  target_link_libraries(braid_${folder} PUBLIC LibTorch::fmt Threads::Threads ${arg_DEPENDS} PRIVATE ${arg_PRIVATE})
  set(fuzzed OFF)
  if(BRAID_FUZZ AND folder IN_LIST fuzzed_folders)
    set(fuzzed ON)
    target_compile_options(braid_${folder} PRIVATE ${fuzz_coverage})
  endif()
  if(fuzzed AND arg_NO_TORCH)
    # Speed, and the assertions of the standard library and nlohmann_json, are worth more than the precompiled header.
    target_compile_options(braid_${folder} PRIVATE -O1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
  elseif(NOT arg_NO_TORCH)
    braid_use_torch(braid_${folder} braid_pch)
  elseif(NOT folder STREQUAL kernels) # The kernels have flags of their own, and include little.
    braid_use_pch(braid_${folder} braid_no_torch_pch)
  endif()
  target_link_libraries(braid INTERFACE braid_${folder})
endfunction()

# braid_program(<name> SOURCES ... DEPENDS ...) makes an example or a benchmark, in bin/.
function(braid_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPENDS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_DEPENDS})
  braid_use_torch(${name} braid_pch)
endfunction()

# braid_make_relocatable(<target> <folder> <path>...) builds a shared library in that folder of the build. Once it is
# installed, it looks for its own libraries only in those paths. A DT_RPATH, unlike a DT_RUNPATH, also serves the
# libraries that these libraries need.
function(braid_make_relocatable target folder)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder}
                                             SKIP_BUILD_RPATH OFF BUILD_WITH_INSTALL_RPATH OFF BUILD_RPATH "${ARGN}")
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags,--as-needed)
endfunction()

# braid_find_library(<library> <header>) makes found::<library>, for those that not every distribution gives a CMake
# package.
function(braid_find_library name header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${name}_LIBRARY ${name} REQUIRED)
  add_library(found::${name} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(found::${name} PROPERTIES IMPORTED_LOCATION ${${name}_LIBRARY}
                                                  INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()
