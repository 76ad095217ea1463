#include "launch/failure.h"

#include <braid/launch/launch.h>

#include "monitor/monitor.h"
#include "monitor/reports.h"
#include "support/console.h"
#include "support/place.h"
#include "support/resource_limits.h"

#include <cstdio>
#include <cstdlib>

namespace braid {
namespace {

using detail::Diagnosis;
using detail::Report;

/// LibTorch's errors end in a stack dump, and its allocator's begin with a failed assertion.
std::string_view without_internals(std::string_view text) {
  for (const char* dump : {"\nException raised from", "\nC++ CapturedTraceback", "\nframe #0"}) {
    text = text.substr(0, text.find(dump));
  }
  if (const size_t cause = text.find("can't allocate memory"); cause != std::string_view::npos) {
    if (text.starts_with("[enforce fail")) text.remove_prefix(cause);
  }
  return text;
}

Diagnosis diagnosis_on(const std::exception& error) {
  std::string text(without_internals(error.what()));
  // That is all that std::thread says.
  if (text == detail::system_reason(EAGAIN)) text.insert(0, "cannot start a thread: ");
  return {.status = dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1,
          .headline = detail::printable(detail::with_limit_named(text))};
}

Diagnosis naming_this_rank(Diagnosis diagnosis) {
  const std::string rank = "rank " + detail::variable("RANK");
  const bool one_of_several = rank != "rank " && detail::variable("WORLD_SIZE") != "1";
  if (diagnosis.status == 1 && one_of_several && !diagnosis.headline.starts_with(rank + " ")) {
    diagnosis.headline = rank + ": " + diagnosis.headline;
  }
  return diagnosis;
}

/// Tells the launcher, or else the user. Returns the status to exit with.
int tell_of_failure(const Diagnosis& diagnosis) {
  if (!detail::send_report({Report::Kind::Failure, diagnosis}) && !diagnosis.headline.empty()) {
    detail::write_notice(diagnosis.message());
  }
  return diagnosis.status;
}

}  // namespace

int report_failure(const std::exception& error) {
  Diagnosis diagnosis = diagnosis_on(error);
  // The launcher answers a report by stopping every rank, this one included.
  std::fflush(nullptr);
  const auto monitor = detail::Monitor::current();
  if (!monitor) return tell_of_failure(naming_this_rank(diagnosis));
  diagnosis = monitor->raise(detail::Alarm::Kind::Failure, diagnosis.headline, diagnosis.status);
  if (!monitor->prints_diagnosis()) diagnosis.headline = diagnosis.context = "";
  return tell_of_failure(diagnosis);
}

void detail::raise_failure(const std::exception& error) {
  const Diagnosis own = diagnosis_on(error);
  if (const auto monitor = Monitor::current()) monitor->raise(Alarm::Kind::Failure, own.headline, own.status);
}

int detail::report_late_failure(const std::exception& error) {
  const Diagnosis diagnosis = diagnosis_on(error);
  return send_report({Report::Kind::LateFailure, diagnosis}) ? 0 : tell_of_failure(diagnosis);
}

// It does without the monitor, whose own thread may be the one that has thrown.
void detail::report_uncaught_error() {
  // If the report itself throws, it is for want of memory, and this runs again.
  thread_local bool reporting = false;
  if (std::exchange(reporting, true)) {
    std::fputs("braid: out of memory; see the limits that ulimit -v and ulimit -d show\n", stderr);
    std::_Exit(1);
  }
  try {
    if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
    // There is none when a constructor in LibTorch has started some of its threads, and was refused the next.
    require_threads(1);
  } catch (const std::exception& error) {
    std::_Exit(tell_of_failure(naming_this_rank(diagnosis_on(error))));
  } catch (...) {
    std::abort();
  }
  std::abort();
}

}  // namespace braid
