#include "job/gpus.h"

#include <braid/comm/gpus.h>
#include <braid/ops/ops.h>

#include "job/join.h"

#include <fmt/format.h>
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

/// Each of the first rank's problems, and those of the first rank that has others.
std::vector<std::string> notices_of(const std::vector<GpuReport>& reports) {
  std::vector<std::string> notices = reports.front().problems;
  const auto is_new = [&](const std::string& problem) { return std::ranges::count(notices, problem) == 0; };
  for (size_t rank = 1; rank < reports.size() && notices.size() == reports.front().problems.size(); ++rank) {
    for (const std::string& problem : reports[rank].problems) {
      if (is_new(problem)) notices.push_back(fmt::format("on rank {}, {}", rank, problem));
    }
  }
  return notices;
}

}  // namespace

Config with_gpus(Config config, const Group& world) {
  if (world.device().is_cpu()) {
    if (config.optimizer.offload) config.notices.emplace_back("optimizer.offload has no effect on the CPU");
    return config;
  }
  const std::vector<GpuReport> reports = gather_reports(world);
  std::ranges::move(notices_of(reports), std::back_inserter(config.notices));

  std::map<std::string, double> sharers;
  config.gpus = {.have_bfloat16 = std::ranges::all_of(reports, &GpuReport::has_bfloat16), .memory = INFINITY};
  for (const GpuReport& report : reports) {
    if (sharers[report.uuid]++ == 0) config.gpus.names.push_back(report.name);
  }
  for (const GpuReport& report : reports)
    config.gpus.memory = std::min(config.gpus.memory, report.free_memory / sharers[report.uuid]);
  return config;
}

}  // namespace braid::train
