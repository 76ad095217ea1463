find_package(CLI11 REQUIRED)
find_package(tomlplusplus REQUIRED)

set(missing_feature WARNING)
if(BRAID_REQUIRE_ALL)
  set(missing_feature FATAL_ERROR)
endif()

include_directories(.)
foreach(folder tokenizer jinja chat download report data)
  add_subdirectory(${folder})
endforeach()

file(GLOB first_half CONFIGURE_DEPENDS config/*.cpp hub/*.cpp plan/*.cpp)
file(GLOB second_half CONFIGURE_DEPENDS job/*.cpp run/*.cpp)
braid_library(train SOURCES ${first_half} ${second_half}
              DEPENDS braid_chat braid_checkpoint braid_data braid_data_parallel braid_download braid_lora braid_pipeline
                      braid_report
              PRIVATE CLI11::CLI11 tomlplusplus::tomlplusplus)
# GCC 12 takes the inline storage of a new c10::SmallVector for uninitialised memory that is read.
target_compile_options(braid_train PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# Two unity sources, which two cores compile at once.
set_target_properties(braid_train PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(${first_half} PROPERTIES UNITY_GROUP config_hub_plan)
set_source_files_properties(${second_half} PROPERTIES UNITY_GROUP job_run)
