find_package(simdjson REQUIRED)
braid_find_library(z zlib.h)
braid_find_library(zstd zstd.h)

braid_library(data NO_TORCH SOURCES inputs.cpp npy.cpp prepare.cpp samples.cpp stream.cpp token_writer.cpp tokens.cpp
              DEPENDS braid_tokenizer PRIVATE found::z found::zstd simdjson::simdjson)
