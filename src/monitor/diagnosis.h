#pragma once

#include "monitor/record.h"

#include <map>
#include <string>
#include <vector>

namespace braid::detail {

/// A sign that a job cannot continue.
struct Alarm {
  enum class Kind : uint8_t {
    Failure,  ///< The rank has an error of its own.
    Death,    ///< The rank's process has ended without a report.
    Silence,  ///< The rank has sent no status for as long as the timeout.
    Timeout,  ///< The rank has waited in an operation for as long as the timeout.
    Loss,     ///< The rank has lost its connection to a peer.
  };

  Kind kind = Kind::Failure;
  int rank = 0;
  std::string message;
  int status = 1;  ///< The exit status.

  /// Whether this kind of alarm is a cause of failure. The other kinds are symptoms.
  bool is_cause() const { return kind == Kind::Failure || kind == Kind::Death; }
};

/// The first cause of a job's end.
struct Diagnosis {
  int rank = 0;  ///< The rank that caused the failure.
  int status = 1;
  std::string headline;
  std::string context;  ///< Where that rank was, and who was waiting for whom.
  /// The ranks that cannot be counted on to tell the user.
  std::vector<int> absent;

  std::string message() const { return context.empty() ? headline : headline + ". " + context; }
};

/// All that is known when a job fails.
struct Evidence {
  Alarm alarm;
  std::map<int, Status> ranks;  ///< The last status from each rank.
  std::vector<int> silent;      ///< The ranks that have sent nothing since the alarm, in order.
  std::vector<int> hosts;       ///< Equal for the ranks of one host.
  double timeout = 0;
};

Diagnosis diagnose(const Evidence& evidence);

std::string describe_oom_kill(int rank);

}  // namespace braid::detail
