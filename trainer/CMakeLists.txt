find_package(tomlplusplus REQUIRED)

include_directories(.)
foreach(folder tokenizer report data)
  add_subdirectory(${folder})
endforeach()

file(GLOB sources CONFIGURE_DEPENDS config/*.cpp hub/*.cpp job/*.cpp plan/*.cpp run/*.cpp)
braid_library(train SOURCES ${sources}
              DEPENDS braid_checkpoint braid_data braid_data_parallel braid_models braid_pipeline braid_report
              PRIVATE tomlplusplus::tomlplusplus)
# In two halves, which two cores compile at once.
list(LENGTH sources count)
math(EXPR half "(${count} + 1) / 2")
set_target_properties(braid_train PROPERTIES UNITY_BUILD_BATCH_SIZE ${half})
