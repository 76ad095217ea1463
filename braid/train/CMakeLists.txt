find_package(tomlplusplus REQUIRED)

braid_library(train
              SOURCES architecture.cpp batches.cpp config.cpp config_text.cpp corpus.cpp export.cpp fields.cpp
                      generate.cpp hub_cache.cpp job.cpp join.cpp layout.cpp model.cpp model_gpt2.cpp model_llama.cpp
                      progress.cpp reporter.cpp run_folder.cpp stop_signal.cpp stragglers.cpp
                      train.cpp trainer.cpp verify.cpp weights.cpp
              DEPENDS braid_checkpoint braid_data braid_data_parallel braid_models braid_pipeline
              PRIVATE tomlplusplus::tomlplusplus)
