find_package(nlohmann_json REQUIRED)
find_package(tomlplusplus REQUIRED)

braid_library(train
              SOURCES config.cpp config_text.cpp fields.cpp hugging_face.cpp job.cpp layout.cpp model.cpp progress.cpp
                      run_folder.cpp train.cpp trainer.cpp
              DEPENDS braid_checkpoint braid_data braid_data_parallel braid_models braid_optim braid_pipeline
              PRIVATE nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
