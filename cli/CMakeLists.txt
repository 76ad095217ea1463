find_package(CLI11 REQUIRED)

add_executable(braid_cli export.cpp generate.cpp inspect.cpp job_command.cpp keys.cpp launch.cpp main.cpp plan.cpp
                         prepare.cpp report.cpp schedule.cpp train.cpp verify.cpp)
set_target_properties(braid_cli PROPERTIES OUTPUT_NAME braid)
target_include_directories(braid_cli PRIVATE ${support_only} ../trainer)
target_compile_options(braid_cli PRIVATE -O1)
target_link_libraries(braid_cli PRIVATE braid::braid CLI11::CLI11)
