braid_library(base NO_TORCH SOURCES arena.cpp cgroup.cpp choices.cpp cores.cpp durable.cpp files.cpp json.cpp
                                    mapped_file.cpp markup.cpp memory.cpp network.cpp place.cpp progress_bar.cpp
              DEPENDS $<BUILD_INTERFACE:found::headers>)
