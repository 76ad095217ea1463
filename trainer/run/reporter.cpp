#include "run/reporter.h"

#include <braid/checkpoint/checkpoint.h>

#include "run/utilisation.h"
#include "support/console.h"

namespace braid::train {

Reporter::Reporter(const RunFolder& folder, const Job& job, const Group& world, std::vector<std::string> hosts,
                   bool will_save)
    : job_(job),
      log_(folder),
      progress_(job.resumption ? job.resumption->step : 0, job.config.training.steps),
      hosts_(std::move(hosts)) {
  const Config& config = job.config;
  const std::string about = summary(job, world);
  print_summary(job, fmt::format("{}output  {}\n", about, config.job.output.string()));
  if (config.on_gpus() && !peak_flops(config))
    detail::say("The log has no MFU, since braid does not know this GPU's peak; set metrics.peak_tflops.\n");
  if (!job.resumption || job.resumption->is_new_branch) {
    if (!will_save) detail::say("The weights will not be saved: checkpoint.interval is 0.\n");
    if (const auto earlier = log_.begin(config, about)) {
      detail::say("Starting from step {}. The run that was there had no checkpoint, and is now in {}/\n",
                  job.resumption ? job.resumption->step + 1 : 1, earlier->filename().string());
    }
    if (!job.resumption) return;
    detail::say("Branching from {}.\n", job.resumption->folder.string());
    for (const std::string& sentence : job.resumption->report) detail::say("{}\n", sentence);
  } else if (job.resumption->step >= config.training.steps) {
    log_.restore(job.resumption->last_metrics);
    detail::say(
        "This run has reached step {} already, and is left as it is. Raise {} to continue it, or set "
        "another job.output to start a new run.\n",
        job.resumption->step, config.training.epochs > 0 ? "training.epochs" : "training.steps");
  } else {
    log_.resume(config, about, job.resumption->step);
    log_.restore(job.resumption->last_metrics);
    detail::say("Resuming from the checkpoint of step {}.\n", job.resumption->step);
    for (const std::string& sentence : job.resumption->report) detail::say("{}\n", sentence);
  }
}

void Reporter::report(const Metrics& metrics, const std::optional<report::Trace>& trace) {
  ++steps_;
  if (!metrics.has_targets() && steps_without_targets_++ == 0) {
    detail::notice(
        "step {} has only prompts, so it has no loss and makes no update; raise training.seq_len or "
        "training.global_batch",
        metrics.step);
  }
  if (!metrics.skipped.empty()) {
    ++skipped_steps_;
    progress_.note(fmt::format("step {} is skipped: {}", metrics.step, metrics.skipped));
  }
  progress_.show(metrics);
  log_.record(metrics);
  if (trace) log_.record(*trace);
  if (const auto slow = stragglers_.observe(metrics.ranks)) {
    progress_.note(
        fmt::format("rank {} on host '{}' is slow: for {} steps it has taken {:.1f} times as long as the others "
                    "for its work",
                    slow->rank, hosts_[slow->rank], slow->steps, slow->slowdown));
  }
}

void Reporter::report_last_validation(const ValidationLosses& losses) {
  print_validation(losses);
  log_.add_validation_to_last_step(losses);
}

void Reporter::report_end(int64_t saved_step, bool stopped) {
  if (steps_without_targets_ > 0)
    progress_.note(fmt::format("{} of {} steps had no target, and made no update.", steps_without_targets_, steps_));
  if (skipped_steps_ > 0) progress_.note(fmt::format("{} of {} steps were skipped.", skipped_steps_, steps_));
  if (stopped) {
    const std::string line =
        saved_step == 0
            ? "Stopped by a signal, before the first step."
            : fmt::format("Stopped by a signal, with a checkpoint of step {}. The same command resumes from there.",
                          saved_step);
    // Ctrl-C ends a `tee` too.
    detail::output_reader_has_gone() ? detail::write_notice(line) : progress_.note(line);
  } else if (steps_ > 0 && saved_step > 0) {
    progress_.note(
        fmt::format("Saved {}", Checkpoints::folder(job_.config.job.output / kCheckpointsFolder, saved_step).string()));
  }
}

}  // namespace braid::train
