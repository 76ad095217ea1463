braid_library(support NO_TORCH
              SOURCES arena.cpp cgroup.cpp checksum.cpp choices.cpp console.cpp cores.cpp durable.cpp files.cpp json.cpp
                      mapped_file.cpp markup.cpp memory.cpp network.cpp openmp_note.cpp paths.cpp permissions.cpp place.cpp
                      progress_bar.cpp random_name.cpp resource_limits.cpp running_clock.cpp signals.cpp slurm.cpp stamp.cpp
                      unfinished.cpp unicode.cpp
              DEPENDS found::headers)
target_link_libraries(braid_support PRIVATE ICU::uc)
