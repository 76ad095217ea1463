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
    Death,    ///< Its process has ended without a word.
    Silence,  ///< Nothing has come from it for as long as the timeout.
    Timeout,  ///< It has waited for that long.
    Loss,     ///< A peer of its has gone.
  };

  Kind kind = Kind::Failure;
  int rank = 0;
  std::string message;
  int status = 1;  ///< To exit with.

  /// The others only follow from some cause.
  bool is_cause() const { return kind == Kind::Failure || kind == Kind::Death; }
};

/// The first cause of a job's end.
struct Diagnosis {
  int rank = 0;  ///< The one to blame.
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
  std::map<int, Status> ranks;  ///< The last word from each.
  std::vector<int> silent;      ///< Those that have said nothing since the alarm.
  std::vector<int> hosts;       ///< Equal for the ranks of one host.
  double timeout = 0;
};

Diagnosis diagnose(const Evidence& evidence);

std::string describe_oom_kill(int rank);

}  // namespace braid::detail
