#include "run/loop.h"

#include <braid/comm/control.h>

#include "job/elastic.h"
#include "run/reporter.h"
#include "run/stop_signal.h"
#include "run/tracing.h"
#include "support/console.h"
#include "support/network.h"
#include "support/permissions.h"

#include <chrono>
#include <thread>

namespace braid::train {
namespace {

/// When the `checkpoint` keys ask for a save.
class SaveTimes {
 public:
  SaveTimes(const Config& config, bool resumed)
      : steps_(config.checkpoint.interval),
        minutes_(config.checkpoint.minutes > 0                  ? config.checkpoint.minutes
                 : config.given.contains("checkpoint.interval") ? 0
                                                                : kUsualMinutes),
        // A run that has checkpoints never ends beyond them.
        at_end_(steps_ > 0 || minutes_.count() > 0 || resumed) {}

  bool at_end() const { return at_end_; }
  bool is_due_after(int64_t step) const { return steps_ > 0 && step % steps_ == 0; }
  /// By this rank's own clock.
  bool is_overdue() const { return minutes_.count() > 0 && std::chrono::steady_clock::now() - last_ >= minutes_; }
  void note_save() { last_ = std::chrono::steady_clock::now(); }

 private:
  static constexpr double kUsualMinutes = 30;

  int64_t steps_;
  std::chrono::duration<double, std::ratio<60>> minutes_;
  bool at_end_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

/// Nobody can read a checkpoint who cannot read the data, the first weights, and the checkpoint that the run resumed.
std::filesystem::perms checkpoint_permissions(const Job& job, const Group& world) {
  const std::string mode = text_from_rank_zero(world, [&] {
    const Config::Path root = job.config.job.output / kCheckpointsFolder;
    std::vector<Config::Path> sources = job.corpus.token_files();
    for (const Config::Path& folder : {job.model.folder, job.resumption ? job.resumption->folder : ""}) {
      std::error_code absent;
      for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
        if (entry.path().extension() == ".safetensors" && entry.exists(absent)) sources.push_back(entry.path());
      }
    }
    return std::to_string(detail::narrowest_mode(sources, root));
  });
  // Only reading is narrowed, so that a team's umask still lets its members write.
  using std::filesystem::perms;
  const auto narrowest = static_cast<perms>(std::stoi(mode));
  perms permissions{0666};
  if ((narrowest & perms::group_read) == perms::none) permissions &= ~perms::group_all;
  if ((narrowest & perms::others_read) == perms::none) permissions &= ~perms::others_all;
  return permissions;
}

class Loop {
 public:
  Loop(const Job& job, Trainer& trainer, Checkpoints checkpoints, const std::optional<RunFolder>& folder,
       const Group& world)
      : job_(job),
        trainer_(trainer),
        world_(world),
        folder_(folder),
        state_(trainer.state().set_permissions(checkpoint_permissions(job, world))),
        checkpoints_(std::move(checkpoints)),
        save_times_(job.config, resumes()),
        interruptions_(world),
        first_step_(trainer.steps() + 1),
        saved_step_(resumes() ? trainer.steps() : 0) {
    std::vector<std::string> hosts = gather_text(world, detail::host_name());
    catch_stop_signals();
    if (folder) reporter_.emplace(*folder, job, world, std::move(hosts), save_times_.at_end());
  }

  void run() {
    // The parent may remove the checkpoint that a branch began with.
    if (save_times_.at_end()) save();
    checkpoints_.wait();
    if (save_times_.at_end() && trainer_.replicas().size() > 1) {
      saver_.emplace(
          checkpoints_, trainer_.replicas(), trainer_.steps(),
          [this] { return trainer_.state_at_failure().set_permissions(state_.permissions()); },
          [](const std::string& sentence) { detail::say("{}\n", sentence); });
    }
    saver_ ? saver_->run([this] { take_steps(); }) : take_steps();
  }

 private:
  bool resumes() const { return job_.resumption && !job_.resumption->is_new_branch; }

  void take_steps() {
    if (resumes() && validation_is_due()) catch_up_on_validation();
    prepare_next_step();
    while (!interruptions_.stopping() && !is_finished()) {
      step();
      const bool overdue = prepare_next_step();
      if (interruptions_.stopping()) break;
      if ((overdue || save_times_.is_due_after(trainer_.steps())) && !trainer_.may_be_diverging()) save();
      // So that a save that has failed ends the job now, and not at the next.
      if (!checkpoints_.busy()) checkpoints_.wait();
    }
    if (interruptions_.failed()) end_after_failure();
    if (interruptions_.stopping() || save_times_.at_end()) save_and_wait();
    if (reporter_) reporter_->report_end(saved_step_, /*stopped=*/interruptions_.stopping());
    if (!interruptions_.stopping() || is_finished() || !must_fail_to_continue(job_.config)) return;
    run_on_rank_zero(world_, [&] {
      throw Error(
          "a signal has stopped the job at step {}. The ranks exit with status 1, so that torchrun starts them again "
          "on the hosts that it has",
          trainer_.steps());
    });
  }

  bool is_finished() const { return trainer_.steps() >= job_.config.training.steps; }

  bool validation_is_due() const {
    constexpr int64_t kUsualInterval = 100;
    const int64_t interval = job_.config.validation.interval;
    return !job_.corpus.validation.empty() &&
           (is_finished() || trainer_.steps() % (interval > 0 ? interval : kUsualInterval) == 0);
  }

  /// The last step's validation may have been cut short by a signal or a failure, or have been asked for only now.
  void catch_up_on_validation() {
    if (!interruptions_.agree(reporter_ && reporter_->lacks_last_validation())) return;
    const ValidationLosses losses = trainer_.validate(interruptions_);
    if (reporter_ && !losses.empty()) reporter_->report_last_validation(losses);
  }

  void step() {
    std::optional<StepTracer> tracer;
    if (is_traced(job_.config, trainer_.steps() + 1, first_step_)) tracer.emplace(world_);
    Metrics metrics;
    try {
      metrics = trainer_.step(nullptr, saver_ ? &*saver_ : nullptr);
    } catch (const StepNotFinite& error) {
      if (saver_) saver_->cancel();
      throw Error("{}{}", error.what(), save_before_divergence());
    }
    const auto trace = tracer ? std::optional(tracer->collect(job_, metrics.step)) : std::nullopt;
    if (validation_is_due()) metrics.validation = trainer_.validate(interruptions_);
    if (reporter_) interruptions_.guard([&] { reporter_->report(metrics, trace); });
  }

  /// Reads the next batch, and lets the ranks agree on whether to stop. Returns whether a save is overdue.
  bool prepare_next_step() {
    if (!is_finished()) interruptions_.guard([&] { trainer_.read_next_batch(); });
    return interruptions_.agree(/*votes=*/reporter_ && save_times_.is_overdue());
  }

  void save() {
    if (saved_step_ == trainer_.steps()) return;
    trainer_.check_state_is_finite();
    follow_folder();
    if (reporter_) interruptions_.guard([&] { reporter_->flush(); });
    checkpoints_.save(state_.set_provisional(trainer_.may_be_diverging()), trainer_.steps());
    saved_step_ = trainer_.steps();
    save_times_.note_save();
  }

  void save_and_wait() {
    save();
    checkpoints_.wait();
    interruptions_.rethrow();
  }

  /// Saves, and throws the error that has interrupted the job with a sentence on how that went.
  void end_after_failure() {
    // The cause may be a user who is deleting the folder, into which a checkpoint must then not be put.
    std::this_thread::sleep_for(std::chrono::seconds(1));
    run_on_rank_zero(world_, [&] { folder_->location(); });
    std::string outcome;
    try {
      save();
      checkpoints_.wait();
      outcome = saved_step_ == 0 ? "No step was taken" : fmt::format("The run is saved at step {}", saved_step_);
    } catch (const Error& error) {
      outcome = fmt::format("Step {} could not be saved: {}", trainer_.steps(), error.what());
    }
    try {
      // A folder that has moved has taken the tokens along, and is then the cause of any other error.
      run_on_rank_zero(world_, [&] { folder_->check_in_place(); });
      interruptions_.rethrow();
    } catch (const UsageError& error) {
      throw UsageError("{}. {}", error.what(), outcome);
    } catch (const Error& error) {
      throw Error("{}. {}", error.what(), outcome);
    }
  }

  /// The steps just before a divergence may have damaged the weights, so this checkpoint gets a name that no job
  /// resumes from by itself. Returns a sentence on where they are, if they are worth saving.
  std::string save_before_divergence() {
    if (!save_times_.at_end() || saved_step_ == trainer_.steps()) return "";
    const Config::Path root = job_.config.job.output / kCheckpointsFolder;
    const auto unused_name = [&] {
      folder_->check_in_place();
      const std::string usual = fmt::format("before-divergence-{}", trainer_.steps());
      std::string name = usual;
      for (int copy = 2; exists(root / name); ++copy) name = fmt::format("{}.{}", usual, copy);
      return name;
    };
    Config::Path folder;
    try {
      checkpoints_.wait();
      trainer_.check_state_is_finite();
      folder = root / text_from_rank_zero(world_, unused_name);
      save_checkpoint(state_, folder, world_);
    } catch (const Error&) {
      return "";  // The divergence is the error to report.
    }
    return fmt::format(". The state before it is in '{}'; to resume from there, rename that to step-{}",
                       folder.string(), trainer_.steps());
  }

  /// A job saves only into the folder that it holds, wherever the user has moved that to.
  void follow_folder() {
    const std::string moved_to = text_from_rank_zero(world_, [&] {
      const Config::Path location = folder_->location();
      return location == folder_->path() ? "" : location.string();
    });
    if (moved_to.empty()) return;
    const Config::Path root = Config::Path(moved_to) / kCheckpointsFolder;
    try {
      checkpoints_.set_root(root);
    } catch (const Error&) {
      checkpoints_.set_root(root);  // The move has broken a save in the background, which the next save replaces.
    }
  }

  const Job& job_;
  Trainer& trainer_;
  Group world_;
  const std::optional<RunFolder>& folder_;
  State state_;
  Checkpoints checkpoints_;
  SaveTimes save_times_;
  Interruptions interruptions_;
  std::optional<Reporter> reporter_;
  int64_t first_step_;
  int64_t saved_step_;
  std::optional<FailureSaver> saver_;
};

}  // namespace

void run_steps(const Job& job, Trainer& trainer, Checkpoints checkpoints, const std::optional<RunFolder>& folder,
               const Group& world) {
  Loop(job, trainer, std::move(checkpoints), folder, world).run();
}

}  // namespace braid::train
