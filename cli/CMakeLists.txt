find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(braid_cli launch.cpp main.cpp schedule.cpp train.cpp)
set_target_properties(braid_cli PROPERTIES OUTPUT_NAME braid)
target_compile_options(braid_cli PRIVATE -O1)
target_link_libraries(braid_cli PRIVATE braid::braid CLI11::CLI11 nlohmann_json::nlohmann_json)
