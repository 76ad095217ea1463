#include <braid/error.h>
#include <braid/launch/program.h>

#include "launch/copies.h"
#include "launch/failure.h"
#include "launch/last_work.h"
#include "monitor/monitor.h"
#include "monitor/reports.h"
#include "support/console.h"
#include "support/openmp_note.h"
#include "support/place.h"

#include <cstdlib>
#include <mutex>
#include <thread>

namespace braid {
namespace {

/// Skips the destructors of static objects, which threads that are stuck in a failed job may still use.
[[noreturn]] void end_rank(const std::exception& error) {
  static std::mutex first_to_come;
  first_to_come.lock();
  const int status = report_failure(error);
  detail::do_last_work();
  detail::remove_openmp_note();
  std::_Exit(status);
}

/// Runs this process's rank. If the job fails while it is busy or stuck, it is ended from outside.
void run_rank(const std::function<void()>& run) {
  detail::Monitor::on_diagnosis([](const detail::Diagnosis& diagnosis) {
    std::thread([message = diagnosis.message()] {
      // A cluster's launcher kills all ranks when the first has ended, and so the one with the message must be that.
      const bool hurries =
          detail::variable(detail::kLauncherVariable).empty() && detail::Monitor::current()->prints_diagnosis();
      if (!hurries) {
        const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(1500);
        detail::do_last_work();
        std::this_thread::sleep_until(end);
      }
      end_rank(Error("{}", message));
    }).detach();
  });
  try {
    run();
  } catch (const std::exception& error) {
    end_rank(error);
  }
  detail::write_output("");  // A copy of the launcher ends without flushing stdio.
  detail::remove_openmp_note();
}

/// Ranks print for themselves, so each checks its own output, once nothing can be lost by failing.
int check_output_of_rank() {
  try {
    detail::check_output();
    return 0;
  } catch (const Error& error) {
    return detail::report_late_failure(error);
  }
}

}  // namespace

int fork_ranks(int ranks, const std::function<void()>& body, const LaunchOptions& options,
               const std::function<void()>& check) {
  const auto rank = [&] {
    run_rank(body);
    return check_output_of_rank();
  };
  if (!launched()) {
    const auto checker = [&] {
      run_rank(check);
      // A job that saves its work is not given up for output that was lost.
      return options.orderly_stop ? 0 : check_output_of_rank();
    };
    const int refusal = check ? detail::launch_copies(1, checker, {}) : 0;
    return refusal != 0 ? refusal : detail::launch_copies(ranks, rank, options);
  }
  if (options.max_restarts == 0) return rank();
  if (detail::starter() != detail::Starter::Torchrun) return detail::supervise_self(rank, options);
  if (detail::variable("RANK") == "0") {
    detail::notice("max_restarts has no effect under torchrun, which has its own --max-restarts");
  }
  return rank();
}

}  // namespace braid
