# Only ICU's headers are used.
find_path(icu_INCLUDE_DIR unicode/utf16.h)
if(NOT icu_INCLUDE_DIR)
  braid_fetch_headers(icu https://github.com/unicode-org/icu.git release-77-1 icu4c/source/common)
endif()

braid_library(support NO_TORCH
              SOURCES arena.cpp cgroup.cpp checksum.cpp choices.cpp console.cpp cores.cpp durable.cpp files.cpp json.cpp
                      mapped_file.cpp markup.cpp memory.cpp network.cpp paths.cpp permissions.cpp place.cpp progress_bar.cpp
                      resource_limits.cpp running_clock.cpp signals.cpp stamp.cpp unfinished.cpp unicode.cpp
              DEPENDS $<BUILD_INTERFACE:found::headers>)
target_include_directories(braid_support SYSTEM PRIVATE ${icu_INCLUDE_DIR})
