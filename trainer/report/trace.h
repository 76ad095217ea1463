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
    std::vector<Span> spans;  ///< Those of the host's thread.
    /// Those of each stream of the rank's GPU. The first stream computes, and the others communicate.
    std::vector<std::vector<Span>> streams = {};

    /// The spans of whatever does the rank's computation.
    const std::vector<Span>& of_device() const { return streams.empty() ? spans : streams.front(); }
  };

  int64_t step = 0;
  std::string schedule;  ///< The pipeline's schedule, as CSV.
  std::vector<Rank> ranks;
  /// Above 1, the ranks are so many replicas one after the other, each with its own pipeline.
  size_t replicas_apart = 1;

  void start_at_zero();

  /// Returns the trace in the Trace Event format that Perfetto reads, with a process for each rank, and a thread for
  /// its host and for each of its streams.
  std::string to_json() const;
  /// Throws a UsageError that names `file`.
  static Trace from_json(std::string_view text, const std::filesystem::path& file);
};

}  // namespace braid::report
