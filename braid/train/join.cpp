#include <braid/checkpoint/manifest.h>
#include <braid/comm/init.h>
#include <braid/comm/nccl/backend.h>
#include <braid/schedule/csv.h>
#include <braid/train/join.h>

#include <nlohmann/json.hpp>

namespace braid::train {
namespace {

using Facts = std::map<std::string, std::string>;

void check_same(const Facts& own, const Group& world) {
  const auto all =
      world.all_gather_text(nlohmann::json(own).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  const auto odd = std::ranges::find_if(all, [&](const std::string& text) { return text != all.front(); });
  if (odd == all.end()) return;
  const auto first = nlohmann::json::parse(all.front()).get<Facts>();
  auto other = nlohmann::json::parse(*odd).get<Facts>();
  for (const auto& [name, value] : first) {
    if (other[name] == value) continue;
    throw UsageError("the ranks disagree on {}: it is {} on rank 0, but {} on rank {}; start all with the same job",
                     name, value, other[name], odd - all.begin());
  }
  throw UsageError("rank {} has settings that rank 0 does not know; run the same braid on all", odd - all.begin());
}

}  // namespace

bool uses_gpus(const Config& config) {
  if (config.job.device == "cpu" && config.parallel.backend == "nccl") {
    throw UsageError("parallel.backend = nccl is for GPUs, but job.device is cpu; set it to auto, shm or gloo");
  }
  if (config.job.device != "cuda" && config.parallel.backend != "nccl") {
    return config.job.device == "auto" && !config.training.reproducible && cuda_available();
  }
  if (!cuda_available()) {
    const bool by_device = config.job.device == "cuda";
    throw UsageError("{} needs a GPU, but {}; set it to {}",
                     by_device ? "job.device = cuda" : "parallel.backend = nccl", detail::why_no_gpu(),
                     by_device ? "cpu" : "auto");
  }
  if (config.training.reproducible) {
    throw UsageError("training.reproducible needs job.device = cpu, since a GPU's kernels add in no fixed order");
  }
  return true;
}

Group join_job(const Config& config) {
  InitOptions options{.timeout = std::chrono::duration<double>(config.parallel.timeout),
                      .threads = static_cast<int>(config.parallel.threads),
                      .device = uses_gpus(config) ? at::kCUDA : at::kCPU,
                      .interface = config.parallel.interface};
  for (const Backend backend : {Backend::Shm, Backend::Gloo, Backend::Nccl}) {
    if (config.parallel.backend == to_string(backend)) options.backend = backend;
  }
  Group world = init(options);
  Facts facts = shared_settings(config);
  facts["job.device"] = world.device().is_cpu() ? "cpu" : "cuda";
  check_same(facts, world);
  return world;
}

void check_same_inputs(const Job& job, const Group& world) {
  check_same({{"the model's shape", job.model.shape.dump()},
              {"the checksum of model.path", job.origin},
              {"the data of data.path", job.describe_data()},
              {"the number of validation samples", std::to_string(job.corpus.validation_samples)},
              {"the checksum of the schedule", detail::checksum(schedule::to_csv(job.layout.schedule))}},
             world);
}

}  // namespace braid::train
