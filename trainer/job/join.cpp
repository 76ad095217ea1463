#include "job/join.h"

#include <braid/comm/control.h>
#include <braid/comm/init.h>
#include <braid/ops/ops.h>
#include <braid/schedule/csv.h>

#include "job/check.h"
#include "support/checksum.h"
#include "support/durable.h"
#include "support/network.h"
#include "support/random_name.h"
#include "support/unfinished.h"

#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include <future>
#include <thread>

namespace braid::train {
namespace {

using Facts = std::map<std::string, std::string>;

void check_same(const Facts& facts, const Group& world) {
  const std::string text = nlohmann::json(facts).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const std::string of_rank_zero = broadcast_text(world, text);
  run_on_all_ranks(world, [&] {
    if (text == of_rank_zero) return;
    auto own = nlohmann::json::parse(text).get<Facts>();
    for (const auto& [name, value] : nlohmann::json::parse(of_rank_zero).get<Facts>()) {
      if (own[name] == value) continue;
      throw UsageError("the ranks disagree on {}: it is {} on rank 0, but {} on rank {}; start all with the same job",
                       name, value, own[name], world.rank());
    }
    throw UsageError("rank {} has settings that rank 0 does not know; run the same braid on all", world.rank());
  });
}

/// Waits for a few seconds, in which a network file system may still show an older state.
bool appears(const Config::Path& file) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    std::error_code absent;
    // Listing a folder makes an NFS client ask the server about it again.
    for (const auto& folder : {file.parent_path().parent_path(), file.parent_path()}) {
      const std::filesystem::directory_iterator listing(folder, absent);
    }
    if (exists(file, absent)) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
  }
  return false;
}

void check_same_inputs(const Job& job, const Group& world) {
  std::string validation;
  for (const ValidationSet& set : job.corpus.validation) validation += set.name + set.checksum;
  check_same({{"the model's shape", job.model.shape.dump()},
              {"the model's settings", job.model.adjustable.dump()},
              {"the checksum of model.path", job.origin},
              {"the checksum of data.path", detail::checksum(job.corpus.record.to_json())},
              {"the checksum of validation.path", detail::checksum(validation)},
              {"the checksum of the schedule", detail::checksum(schedule::to_csv(job.layout.schedule))}},
             world);
}

}  // namespace

Group join_job(const Config& config) {
  const at::DeviceType device = uses_gpus(config) ? at::kCUDA : at::kCPU;
  InitOptions options{.timeout = std::chrono::duration<double>(config.parallel.timeout),
                      .threads = static_cast<int>(config.parallel.threads),
                      .device = device,
                      .interface = config.parallel.interface};
  for (const Backend backend : {Backend::Shm, Backend::Gloo, Backend::Nccl}) {
    if (config.parallel.backend == to_string(backend)) options.backend = backend;
  }
  ops::set_reproducible(config.training.reproducible, device);
  Group world = init(options);
  Facts facts = shared_settings(config);
  facts["job.device"] = world.device().is_cpu() ? "cpu" : "cuda";
  check_same(facts, world);
  return world;
}

void without_timeout(const Group& world, const std::function<void()>& work) {
  if (world.size() == 1) return work();
  std::future<void> working = std::async(std::launch::async, work);
  for (bool all_done = false; !all_done;) {
    const at::Tensor busy =
        at::tensor(int32_t{working.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready});
    world.all_reduce(busy).wait();
    all_done = busy.item<int32_t>() == 0;
  }
  run_on_all_ranks(world, [&] { working.get(); });
}

void check_shared_output(const Config& config, const Group& world) {
  if (world.size() == 1) return;
  std::optional<detail::Unfinished> probe;
  const std::string name = text_from_rank_zero(world, [&] {
    probe.emplace(config.job.output / (".probe-" + detail::random_name()));
    detail::DurableFile(probe->path()).finish();
    return probe->path().filename().string();
  });
  const std::string first_host = broadcast_text(world, detail::host_name());
  without_timeout(world, [&] {
    if (appears(config.job.output / name)) return;
    throw UsageError(
        "job.output '{}' of rank {}, on host '{}', is not the folder that rank 0 has on host '{}', so the job could "
        "not save; set it to one folder on a file system that all hosts share",
        config.job.output.string(), world.rank(), detail::host_name(), first_host);
  });
}

Job open_on_all_ranks(const Config& config, const Group& world, std::optional<RunCache>& cache,
                      const std::function<Job(RunCache& cache)>& open) {
  std::optional<Job> job;
  without_timeout(world, [&] {
    if (world.rank() != 0) return;
    job = open(*cache);
    if (cache->was_costly()) cache->commit();
  });
  const std::string shared = broadcast_text(world, cache ? cache->shared().dump() : "");
  const Config::Path scratch =
      broadcast_text(world, cache && cache->folder() != config.job.output ? cache->folder().string() : "");
  std::string new_facts = "{}";
  without_timeout(world, [&] {
    if (world.rank() == 0) return;
    RunCache reader(scratch.empty() ? config.job.output : scratch,
                    fmt::format("the ranks disagree: on rank {}, this key or the tokenizer leads to other text than on "
                                "rank 0, or job.output is another folder; start all with the same job",
                                world.rank()));
    if (!scratch.empty()) reader.build_on(config.job.output);
    reader.shared() = nlohmann::json::parse(shared);
    job = open(reader);
    new_facts = reader.new_facts().dump();
  });
  check_same_inputs(*job, world);
  // Hosts may have copies of the data of their own, which the next start should not read again either.
  for (const std::string& facts : gather_text(world, new_facts)) {
    if (cache) cache->add_facts(nlohmann::json::parse(facts));
  }
  return std::move(*job);
}

}  // namespace braid::train
