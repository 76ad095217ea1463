#include "job/check.h"

#include <braid/comm/gpus.h>
#include <braid/comm/init.h>
#include <braid/error.h>

namespace braid::train {

bool uses_gpus(const Config& config) {
  if (config.job.device == "cpu" && config.parallel.backend == "nccl") {
    throw UsageError("parallel.backend = nccl is for GPUs, but job.device is cpu; set it to auto, shm or gloo");
  }
  if (config.job.device != "cuda" && config.parallel.backend != "nccl") {
    return config.job.device == "auto" && cuda_available();
  }
  if (!cuda_available()) {
    const bool by_device = config.job.device == "cuda";
    throw UsageError("{} needs a GPU, but {}; set it to {}",
                     by_device ? "job.device = cuda" : "parallel.backend = nccl", why_no_gpu(),
                     by_device ? "cpu" : "auto");
  }
  return true;
}

void check_settings(const Config& config) {
  uses_gpus(config);
  for (const char* key : {"plan.memory", "plan.hardware"}) {
    if (config.overridden.contains(key) && !config.given.contains("parallel.auto")) {
      throw UsageError("{} is for planning; add --parallel.auto N, or remove it", key);
    }
  }
  if (config.parallel.tp > 1 && config.parallel.split_mode == "tracer") {
    throw UsageError(
        "parallel.tp = {} needs the model's own modules, which a trace no longer has; set parallel.split_mode to "
        "manual",
        config.parallel.tp);
  }
  if (config.given.contains("training.steps") && config.given.contains("training.epochs")) {
    throw UsageError("training.steps and training.epochs are both set; remove one of them");
  }
  if (!config.parallel.schedule_file.empty() && config.parallel.schedule != "1F1B") {
    throw UsageError("parallel.schedule and parallel.schedule_file are both set; remove one of them");
  }
}

}  // namespace braid::train
