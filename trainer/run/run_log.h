#pragma once

#include "config/config.h"
#include "job/run_folder.h"
#include "report/events.h"
#include "report/trace.h"
#include "run/metrics.h"

#include <optional>

namespace braid::train {

/// The files in a run's folder that describe the run: its settings, its summary, its metrics and its traces. Each call
/// throws if a write fails, or if the folder is no longer in its place.
class RunLog {
 public:
  /// `folder` must outlive the log.
  explicit RunLog(const RunFolder& folder) : folder_(folder) {}

  /// Starts the run's files. Those of an earlier run move to a new subfolder, which is returned.
  std::optional<Config::Path> begin(const Config& config, const std::string& summary);
  /// Continues the files after step `steps`, and drops the metrics of later steps.
  void resume(const Config& config, const std::string& summary, int64_t steps);

  /// Adds the `line` of metrics that a checkpoint has kept, unless that is empty or the log has its step.
  void restore(const std::string& line);

  void record(const Metrics& metrics);
  void record(const report::Trace& trace) const;
  /// Whether the last line of the metrics is that of `step`, and has no validation.
  bool ends_without_validation(int64_t step) const;
  void add_validation_to_last_step(const ValidationLosses& losses) const;
  /// Waits until the recorded metrics are on the disk.
  void flush() const;

 private:
  void append(const nlohmann::ordered_json& line);
  Config::Path path_of(std::string_view name) const;

  const RunFolder& folder_;
  std::optional<report::EventFile> events_;
};

}  // namespace braid::train
