find_package(simdjson REQUIRED)
braid_find_library(yaml-cpp yaml-cpp/yaml.h)
braid_find_library(z zlib.h)
braid_find_library(zstd zstd.h)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
braid_library(data NO_TORCH SOURCES ${sources} DEPENDS braid_chat braid_tokenizer
              PRIVATE found::yaml-cpp found::z found::zstd simdjson::simdjson ${CMAKE_DL_LIBS})
add_subdirectory(tables)
