#include "download/retry.h"

#include "support/console.h"
#include "support/progress_bar.h"

#include <algorithm>
#include <thread>

namespace braid::download {

bool Retries::wait_after(const TransientError& failure) {
  constexpr Seconds kFirstWait{0.5};
  constexpr Seconds kLongestWait{60};
  constexpr Seconds kWorthMentioning{2};
  if (failures_ == most_) return false;
  const Seconds wait = std::min(failure.retry_after.value_or(kFirstWait * (1 << failures_)), kLongestWait);
  ++failures_;
  if (wait >= kWorthMentioning) {
    detail::ProgressBar::clear_line();
    detail::notice("{}; trying again in {:.0f} s", failure.what(), wait.count());
  }
  std::this_thread::sleep_for(wait);
  return true;
}

}  // namespace braid::download
