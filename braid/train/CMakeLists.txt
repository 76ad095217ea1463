find_package(tomlplusplus REQUIRED)

braid_library(train
              SOURCES architecture.cpp batches.cpp config.cpp config_text.cpp corpus.cpp export.cpp export_folder.cpp fields.cpp
                      generate.cpp hub_cache.cpp job.cpp join.cpp layout.cpp model.cpp model_gpt2.cpp model_llama.cpp
                      progress.cpp reporter.cpp run_folder.cpp settings.cpp stop_signal.cpp stragglers.cpp
                      torchtitan.cpp torchtitan_keys.cpp torchtitan_settings.cpp tracing.cpp train.cpp trainer.cpp verify.cpp version.cpp
                      weights.cpp plan/estimate.cpp plan/hardware.cpp plan/measure.cpp plan/parts.cpp plan/plan.cpp
                      plan/search.cpp
              DEPENDS braid_checkpoint braid_data braid_data_parallel braid_models braid_pipeline braid_report
              PRIVATE tomlplusplus::tomlplusplus)
# In two halves, which two cores compile at once.
set_target_properties(braid_train PROPERTIES UNITY_BUILD_BATCH_SIZE 19)
