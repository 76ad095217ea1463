#pragma once

#include <braid/monitor/timeline.h>

#include <filesystem>
#include <string>
#include <vector>

namespace braid::report {

/// What every rank did in one step.
struct Trace {
  using Kind = Timeline::Kind;

  /// A span of a `Timeline`, with its times in microseconds.
  struct Span {
    Kind kind = Kind::Compute;
    std::string name;
    double start = 0;
    double end = 0;
  };

  struct Rank {
    std::string host;
    std::vector<Span> spans;
  };

  int64_t step = 0;
  std::string schedule;  ///< The pipeline's schedule, as CSV.
  std::vector<Rank> ranks;

  void start_at_zero();

  /// Returns the trace in the Trace Event format that Perfetto reads, with a process for each rank.
  std::string to_json() const;
  /// Throws a UsageError that names `file`.
  static Trace from_json(std::string_view text, const std::filesystem::path& file);
};

}  // namespace braid::report
