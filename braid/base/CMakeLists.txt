find_package(nlohmann_json REQUIRED)

braid_library(base NO_TORCH SOURCES cgroup.cpp choices.cpp cores.cpp durable.cpp files.cpp json.cpp mapped_file.cpp
                                    memory.cpp network.cpp place.cpp progress_bar.cpp
              DEPENDS nlohmann_json::nlohmann_json)
