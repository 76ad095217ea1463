#pragma once

#include "run/progress.h"
#include "run/run_log.h"
#include "run/stragglers.h"

namespace braid::train {

/// What rank 0 alone does: it keeps the run's log, and tells the user.
class Reporter {
 public:
  /// `hosts` has the name of each rank's host. `will_save` is whether the job saves after its last step.
  Reporter(const RunFolder& folder, const Job& job, const Group& world, std::vector<std::string> hosts, bool will_save);

  void report(const Metrics& metrics, const std::optional<report::Trace>& trace);
  /// For a resumed run: whether the metrics of its last step have no validation, and the call that adds one.
  bool lacks_last_validation() const { return log_.ends_without_validation(job_.resumption->step); }
  void report_last_validation(const ValidationLosses& losses);
  /// Waits until the metrics so far are on the disk.
  void flush() const { log_.flush(); }
  /// `saved_step` is that of the run's newest checkpoint, or 0. `stopped` is whether a signal has ended the job.
  void report_end(int64_t saved_step, bool stopped);

 private:
  const Job& job_;
  RunLog log_;
  Progress progress_;
  std::vector<std::string> hosts_;
  Stragglers stragglers_;
  int64_t steps_ = 0;  // The steps since this process started.
  int64_t steps_without_targets_ = 0;
  int64_t skipped_steps_ = 0;
};

}  // namespace braid::train
