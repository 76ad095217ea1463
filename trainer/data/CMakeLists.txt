find_package(simdjson REQUIRED)
braid_find_library(yaml-cpp yaml-cpp/yaml.h)
braid_find_library(z zlib.h)
braid_find_library(zstd zstd.h)

braid_library(data NO_TORCH
              SOURCES bin.cpp card.cpp data_set.cpp documents.cpp formats.cpp inputs.cpp integers.cpp json_lines.cpp npy.cpp
                      prepare.cpp counts.cpp packing.cpp record_index.cpp record_walk.cpp samples.cpp stamped_file.cpp stream.cpp token_file.cpp
                      token_writer.cpp tokens.cpp trailer.cpp walk.cpp
              DEPENDS braid_tokenizer PRIVATE found::yaml-cpp found::z found::zstd simdjson::simdjson)
