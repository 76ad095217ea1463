#include "monitor/reports.h"

#include "support/place.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <sstream>

namespace braid::detail {
namespace {

constexpr size_t kLongestReport = size_t{32} << 10;

/// A descriptor's number and its inode. A wrapper may have closed the descriptor, and the number been used again.
std::string address_of(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return fmt::format("{} {}", descriptor, status.st_ino);
}

}  // namespace

ReportInbox::ReportInbox() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends.data()) != 0) throw Error("cannot create a socket: {}", system_reason());
  receiver_ = Descriptor(ends[0]);
  sender_ = Descriptor(ends[1]);
  fcntl(receiver_.get(), F_SETFD, FD_CLOEXEC);
}

std::string ReportInbox::address() const { return address_of(sender_.get()); }

// A report is one datagram: "kind rank status headline", a zero byte, and the context.
std::optional<Report> ReportInbox::take() const {
  std::string datagram(kLongestReport, '\0');
  const auto length = recv(descriptor(), datagram.data(), datagram.size(), MSG_DONTWAIT);
  if (length <= 0) return std::nullopt;
  std::istringstream fields(datagram.substr(0, length));
  int kind = 0;
  Diagnosis diagnosis;
  std::getline(fields >> kind >> diagnosis.rank >> diagnosis.status >> std::ws, diagnosis.headline, '\0');
  std::getline(fields, diagnosis.context, '\0');
  return Report{static_cast<Report::Kind>(kind), std::move(diagnosis)};
}

bool send_report(const Report& report) {
  const std::string address = variable(kLauncherVariable);
  int descriptor = -1;
  if (!(std::istringstream(address) >> descriptor) || address_of(descriptor) != address) return false;
  const Diagnosis& diagnosis = report.diagnosis;
  const std::string datagram = fmt::format("{} {} {} {}{}{}", static_cast<int>(report.kind), diagnosis.rank,
                                           diagnosis.status, diagnosis.headline, '\0', diagnosis.context)
                                   .substr(0, kLongestReport);
  // A full inbox already holds the first cause.
  return send(descriptor, datagram.data(), datagram.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0 || errno == EAGAIN;
}

}  // namespace braid::detail
