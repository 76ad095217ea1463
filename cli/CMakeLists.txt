find_package(CLI11 REQUIRED)

# install/ links the same objects into the module that an installed braid loads.
add_library(braid_commands OBJECT evaluate.cpp export.cpp generate.cpp inspect.cpp job_command.cpp keys.cpp launch.cpp
                                  main.cpp plan.cpp prepare.cpp report.cpp schedule.cpp train.cpp verify.cpp)
target_include_directories(braid_commands PRIVATE ${support_only} ../trainer)
target_compile_options(braid_commands PRIVATE -O1)
target_link_libraries(braid_commands PRIVATE braid::braid CLI11::CLI11)

add_executable(braid_cli)
set_target_properties(braid_cli PROPERTIES OUTPUT_NAME braid)
target_link_libraries(braid_cli PRIVATE braid_commands)
