#include "job/gpus.h"

#include <braid/comm/gpus.h>
#include <braid/error.h>
#include <braid/ops/ops.h>

#include "job/join.h"

#include <ATen/Parallel.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace braid::train {
namespace {

/// What one rank tells the others of its GPU.
struct GpuReport {
  std::string uuid;
  std::string name;
  bool has_bfloat16 = false;
  double free_memory = 0;
  std::vector<std::string> problems;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GpuReport, uuid, name, has_bfloat16, free_memory, problems)

std::vector<GpuReport> gather_reports(const Group& world) {
  std::vector<std::string> problems;
  // cuDNN may take long to build its first plan.
  without_timeout(world, [&] { problems = ops::check_gpu_kernels(world.device()); });
  const GpuProperties own = gpu_properties(world.device());
  const nlohmann::json report =
      GpuReport{gpu_uuid(world.device()), own.name, own.has_bfloat16, own.free_memory, problems};
  std::vector<GpuReport> reports;
  for (const std::string& text : world.all_gather_text(report.dump())) reports.push_back(nlohmann::json::parse(text));
  return reports;
}

/// Replicas would drift apart if their kernels rounded differently.
void check_same_kernels(const std::vector<GpuReport>& reports) {
  const auto without_details = [](const std::string& problem) { return problem.substr(0, problem.find(':')); };
  const auto check = [&](size_t rank, size_t other) {
    for (const std::string& problem : reports[rank].problems) {
      if (std::ranges::count(reports[other].problems, without_details(problem), without_details) > 0) continue;
      throw UsageError(
          "on rank {}, but not on rank {}, {}. All ranks must run the same kernels; leave that GPU out, or set "
          "BRAID_GPU_KERNELS=0 on all of them",
          rank, other, problem);
    }
  };
  for (size_t rank = 1; rank < reports.size(); ++rank) {
    check(rank, 0);
    check(0, rank);
  }
}

}  // namespace

Config with_gpus(Config config, const Group& world) {
  if (world.device().is_cpu()) {
    if (config.optimizer.offload) config.notices.emplace_back("optimizer.offload has no effect on the CPU");
    return config;
  }
  const std::vector<GpuReport> reports = gather_reports(world);
  check_same_kernels(reports);
  const std::vector<std::string>& problems = reports.front().problems;
  std::ranges::copy(problems, std::back_inserter(config.notices));
  if (config.optimizer.offload && config.parallel.threads == 0 && at::get_num_threads() == 1)
    config.notices.emplace_back(
        "optimizer.offload computes each rank's update on one thread; parallel.threads gives it more");

  std::map<std::string, double> sharers;
  config.gpus = {.have_bfloat16 = std::ranges::all_of(reports, &GpuReport::has_bfloat16),
                 .use_fallbacks = !problems.empty(),
                 .memory = INFINITY};
  for (const GpuReport& report : reports) {
    if (sharers[report.uuid]++ == 0) config.gpus.names.push_back(report.name);
  }
  for (const GpuReport& report : reports)
    config.gpus.memory = std::min(config.gpus.memory, report.free_memory / sharers[report.uuid]);
  return config;
}

}  // namespace braid::train
