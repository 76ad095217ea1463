# The small libraries that braid's own needs. ICU must be installed. Each of the others is found, or else fetched.

include(FetchContent)

# braid_fetch_headers(<name> <repository> <tag> <folder>) sets <name>_INCLUDE_DIR to that folder of the repository.
function(braid_fetch_headers name repository tag folder)
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(${name})
  set(${name}_INCLUDE_DIR ${${name}_SOURCE_DIR}/${folder} PARENT_SCOPE)
endfunction()

find_path(nlohmann_INCLUDE_DIR nlohmann/json.hpp)
if(NOT nlohmann_INCLUDE_DIR)
  braid_fetch_headers(nlohmann https://github.com/nlohmann/json.git v3.12.0 include)
endif()
find_path(xxhash_INCLUDE_DIR xxhash.h)
if(NOT xxhash_INCLUDE_DIR)
  braid_fetch_headers(xxhash https://github.com/Cyan4973/xxHash.git v0.8.3 .)
endif()
add_library(found::headers INTERFACE IMPORTED GLOBAL)
target_include_directories(found::headers INTERFACE ${nlohmann_INCLUDE_DIR} ${xxhash_INCLUDE_DIR})

find_package(ICU REQUIRED COMPONENTS uc GLOBAL)

find_package(hwy 1.0.3 QUIET CONFIG)
if(NOT TARGET hwy::hwy)
  foreach(part TESTS EXAMPLES CONTRIB)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  FetchContent_Declare(highway GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.2.0 GIT_SHALLOW ON SYSTEM)
  FetchContent_MakeAvailable(highway)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
endif()
