#pragma once

#include <braid/base/descriptor.h>
#include <braid/report/events.h>
#include <braid/report/trace.h>
#include <braid/train/config.h>
#include <braid/train/metrics.h>

#include <fstream>
#include <optional>

namespace braid::train {

inline constexpr const char* kCheckpointsFolder = "checkpoints";

/// The folder `job.output`, which one job holds at a time.
class RunFolder {
 public:
  /// Creates the folder if need be, and changes nothing in it. Throws a UsageError if it cannot be written, or if a
  /// live job holds it.
  explicit RunFolder(Config::Path path);

  /// Starts the run's files. Those of an earlier run move to a new subfolder, which is returned.
  std::optional<Config::Path> begin(const Config& config, const std::string& summary);
  /// The keys of training and of the optimiser that `config` changes from the run's last start, each in words.
  std::vector<std::string> changes(const Config& config) const;
  /// Goes on with the files after step `steps`, and drops the metrics of later ones.
  void resume(const Config& config, const std::string& summary, int64_t steps);

  void record(const Metrics& metrics);
  void record(const report::Trace& trace) const;
  /// Waits until what is recorded is on the disk.
  void flush() const;

 private:
  Config::Path path_;
  detail::Descriptor lock_;
  std::ofstream metrics_;
  std::optional<report::EventFile> events_;
};

}  // namespace braid::train
