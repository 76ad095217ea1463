#pragma once

#include "monitor/diagnosis.h"
#include "support/descriptor.h"

#include <optional>
#include <string>

namespace braid::detail {

/// The variable through which a rank finds its launcher's `ReportInbox`.
constexpr const char* kLauncherVariable = "BRAID_LAUNCHER";

/// What a rank tells its launcher.
struct Report {
  enum class Kind : uint8_t {
    Diagnosis,    ///< What the ranks have found. They may yet end in good order.
    Failure,      ///< The rank is ending. Without a headline, it leaves the reason to another.
    LateFailure,  ///< The rank has done its work and ends in good order, but the job is to fail.
    Busy,         ///< The job has failed, and the rank needs another moment for its last work.
  };

  Kind kind = Kind::Failure;
  Diagnosis diagnosis;
};

/// Where the ranks' reports queue up, in the order in which they were made. Child processes inherit the way in.
class ReportInbox {
 public:
  ReportInbox();

  /// The value of `kLauncherVariable` for the ranks.
  std::string address() const;
  /// Readable when a report has arrived.
  int descriptor() const { return receiver_.get(); }
  std::optional<Report> take() const;

 private:
  Descriptor receiver_;
  Descriptor sender_;
};

/// Sends a report from this rank to its launcher. Returns false if there is none to reach.
bool send_report(const Report& report);

}  // namespace braid::detail
