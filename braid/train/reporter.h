#pragma once

#include <braid/train/progress.h>
#include <braid/train/run_folder.h>
#include <braid/train/stragglers.h>
#include <braid/train/trainer.h>

namespace braid::train {

/// What rank 0 alone does: it keeps the run's folder, and tells the user.
class Reporter {
 public:
  /// `hosts` has the name of each rank's.
  Reporter(RunFolder folder, const Job& job, const Trainer& trainer, bool resumed, const Group& world,
           std::vector<std::string> hosts);

  void report(const Metrics& metrics, bool durably);
  void report(const report::Trace& trace) const { folder_.record(trace); }
  /// After the checkpoint of a job that a signal has stopped.
  void report_stop(int64_t step);

 private:
  RunFolder folder_;
  Progress progress_;
  std::vector<std::string> hosts_;
  Stragglers stragglers_;
};

}  // namespace braid::train
