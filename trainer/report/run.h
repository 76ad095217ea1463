#pragma once

#include "report/expert_loads.h"
#include "report/trace.h"

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace braid::report {

// The names of the files and subfolders in a run's folder.
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kSettingsFile = "resolved.toml";
inline constexpr const char* kSummaryFile = "summary.txt";
inline constexpr const char* kEventsFolder = "tensorboard";
inline constexpr const char* kTracesFolder = "traces";

struct Point {
  double step = 0;
  double value = 0;
};

/// The contents of a run's folder, which a job may still be writing.
struct Run {
  /// Throws a UsageError unless the folder has metrics, and for a line of them that is damaged and not the last.
  explicit Run(const std::filesystem::path& folder);

  std::string name;
  std::string summary;
  std::string settings;
  std::map<std::string, std::vector<Point>> metrics;
  ExpertLoads expert_loads;    ///< Those of the latest step that has them.
  std::optional<Trace> trace;  ///< The trace of the latest step that has one.
};

}  // namespace braid::report
