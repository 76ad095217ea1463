#pragma once

#include <braid/base/descriptor.h>

#include <optional>
#include <string>

namespace braid::detail {

/// The variable through which a rank finds its launcher's `ReportInbox`.
constexpr const char* kLauncherVariable = "BRAID_LAUNCHER";

/// Why a rank failed, and the exit status that this calls for.
struct Report {
  int rank = 0;
  int status = 1;
  std::string message;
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
bool send_report(int status, const std::string& message);

}  // namespace braid::detail
