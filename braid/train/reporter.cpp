#include <braid/train/reporter.h>

#include <fmt/ranges.h>

#include <cstdio>

namespace braid::train {

Reporter::Reporter(RunFolder folder, const Job& job, const Trainer& trainer, bool resumed, const Group& world,
                   std::vector<std::string> hosts)
    : folder_(std::move(folder)), progress_(trainer.steps(), job.config.training.steps), hosts_(std::move(hosts)) {
  const Config& config = job.config;
  const std::string about = summary(job, world);
  print_summary(job, fmt::format("{}output  {}\n", about, config.job.output.string()));
  if (!resumed) {
    if (config.checkpoint.interval == 0) fmt::print("The weights will not be saved: checkpoint.interval is 0.\n");
    if (const auto earlier = folder_.begin(config, about)) {
      fmt::print("Starting from step 1. The run that was there had no checkpoint, and is now in {}/\n",
                 earlier->filename().string());
    }
  } else if (trainer.steps() >= config.training.steps) {
    fmt::print(
        "This run has reached step {} already. Raise training.steps to go on, or set another job.output to start "
        "anew.\n",
        trainer.steps());
  } else {
    const std::vector<std::string> changes = folder_.changes(config);
    folder_.resume(config, about, trainer.steps());
    fmt::print("Resuming from the checkpoint of step {}.\n", trainer.steps());
    if (!changes.empty()) fmt::print("Changed: {}.\n", fmt::join(changes, ", "));
    if (const std::string earlier = trainer.earlier_data(); !earlier.empty()) {
      fmt::print("The data was {}. The run goes on at sample {} of the present data.\n", earlier, trainer.cursor());
    }
  }
  std::fflush(stdout);
}

void Reporter::report(const Metrics& metrics, bool durably) {
  folder_.record(metrics);
  if (durably) folder_.flush();
  progress_.show(metrics);
  if (const auto slow = stragglers_.observe(metrics.ranks)) {
    progress_.note(
        fmt::format("rank {} on host '{}' is slow: for {} steps it has taken {:.1f} times as long as the others "
                    "for its work",
                    slow->rank, hosts_[slow->rank], slow->steps, slow->slowdown));
  }
}

void Reporter::report_stop(int64_t step) {
  progress_.note(
      fmt::format("Stopped by a signal, with a checkpoint of step {}. The same command goes on from there.", step));
}

}  // namespace braid::train
