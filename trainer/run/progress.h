#pragma once

#include "job/job.h"
#include "run/metrics.h"

#include <chrono>
#include <string>

namespace braid::train {

/// A few lines on the job's model and data.
std::string summary_of_inputs(const Job& job);
/// Those lines, and a few that say how the job will run.
std::string summary(const Job& job, const Group& world);

/// The lines with which `braid evaluate` begins.
std::string summary_of_evaluation(const Job& job, const Config::Path& weights);

/// Prints the job's notices, and then such `lines`.
void print_summary(const Job& job, std::string_view lines);

/// Prints a line for each set of a validation.
void print_validation(const ValidationLosses& losses);

/// Prints a run's progress to standard output: about 20 lines, and one at least every 30 seconds. On a terminal, a
/// last line that is rewritten shows the steps between them, and a bar.
class Progress {
 public:
  /// `done` of the `steps` were taken before.
  Progress(int64_t done, int64_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void show(const Metrics& metrics);
  /// Prints a line among the steps.
  void note(const std::string& line);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t first_;
  int64_t steps_;
  bool terminal_;
  bool line_open_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_step_ = start_;
  Clock::time_point last_kept_ = start_;
  double step_seconds_ = 0;  // A moving average.
};

}  // namespace braid::train
