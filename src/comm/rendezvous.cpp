#include "comm/rendezvous.h"

#include <braid/error.h>

#include <c10/util/Logging.h>

#include <mutex>
#include <random>
#include <sstream>

namespace braid::detail {
namespace {

/// Counts the instances of NoTorchWarnings, which come and go in several threads, and sets LibTorch's log level.
void count_quiet_calls(int change) {
  static std::mutex mutex;
  static int calls = 0;
  static int users_level = 0;
  const std::scoped_lock lock(mutex);
  if (calls == 0) users_level = FLAGS_caffe2_log_level;
  calls += change;
  if (users_level == c10::GLOG_WARNING) FLAGS_caffe2_log_level = calls > 0 ? c10::GLOG_ERROR : users_level;
}

/// Returns what `use` makes of the session's store. Like a call with a timeout, `use` owns all else that it uses.
template <typename Use>
auto ask_store(Session& session, Use use) {
  try {
    return call_with_timeout(session, "rank 0, whose host has the store",
                             [store = session.store, use = std::move(use)] { return use(*store); });
  } catch (const c10::Error& error) {
    session.fail(Alarm::Kind::Loss, fmt::format("rank {} lost the store, which rank 0 hosts, while joining the job: {}",
                                                session.rank, plain_message(error)));
  }
}

}  // namespace

NoTorchWarnings::NoTorchWarnings() { count_quiet_calls(1); }

NoTorchWarnings::~NoTorchWarnings() { count_quiet_calls(-1); }

bool poll_until(const Session& session, const std::function<bool()>& ready) {
  const auto deadline = session.deadline();
  for (std::chrono::microseconds pause(50); !ready(); pause = std::min(pause * 3 / 2, decltype(pause)(20'000))) {
    session.throw_if_aborted();
    if (RunningClock::now() > deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

// torchrun's count of restarts will not do, since a host does not count a restart that another host has caused. So rank
// 0 numbers the attempt. The others may still find an earlier attempt's number in the store. Each therefore draws a
// ticket, and believes only a number that comes with a count of tickets which includes its own, since only a live rank
// 0 can have written that.
std::string agree_on_attempt(const Roster& job) {
  Session& session = *job.session;
  const auto add = [&](const char* key, int64_t value) {
    return ask_store(session, [key, value](c10d::Store& store) { return store.add(key, value); });
  };
  const int64_t number = add(job.rank == 0 ? "braid/attempts" : "braid/tickets", 1);
  int64_t attempt = number;
  const auto offer = [&] {
    ask_store(session, [text = fmt::format("{} {}", attempt, add("braid/tickets", 0))](c10d::Store& store) {
      store.set("braid/offer", text);
    });
  };
  const auto is_offered = [&] {
    int64_t tickets = 0;
    std::istringstream(ask_store(
        session,
        [](c10d::Store& store) { return store.check({"braid/offer"}) ? store.get_to_str("braid/offer") : ""; })) >>
        attempt >> tickets;
    return tickets >= number;
  };
  if (job.rank != 0 && !poll_until(session, is_offered)) session.time_out("rank 0 to join the job");
  std::string prefix = fmt::format("braid/attempt-{}", attempt);
  exchange_in_store(job, prefix + "/present", "", kToJoin, job.rank == 0 ? offer : std::function<void()>());
  return prefix;
}

void claim_rank(Session& session) {
  const std::string size = std::to_string(session.size);
  const std::vector<uint8_t> agreed = ask_store(session, [rank = session.rank, size](c10d::Store& store) {
    if (store.add(fmt::format("claims/{}", rank), 1) > 1) {
      throw UsageError("two processes have joined the job as rank {}; give each its own RANK", rank);
    }
    return store.compareSet("size", std::vector<uint8_t>(), std::vector<uint8_t>(size.begin(), size.end()));
  });
  if (!std::ranges::equal(agreed, size)) {
    throw UsageError("rank {} is in a job of {} ranks, but another in one of {}; give all the same WORLD_SIZE",
                     session.rank, size, std::string(agreed.begin(), agreed.end()));
  }
}

std::vector<std::string> exchange_in_store(const Roster& roster, const std::string& key, const std::string& text,
                                           const std::string& purpose, const std::function<void()>& meanwhile) {
  Session& session = *roster.session;
  std::vector<std::string> keys(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) keys[rank] = fmt::format("{}/{}", key, rank);
  const auto are_set = [&](const std::vector<std::string>& wanted) {
    return ask_store(session, [wanted](c10d::Store& store) { return store.check(wanted); });
  };

  ask_store(session, [own = keys[roster.rank], text](c10d::Store& store) { store.set(own, text); });
  const auto have_all_come = [&] {
    if (meanwhile) meanwhile();
    return are_set(keys);
  };
  if (!poll_until(session, have_all_come)) {
    std::vector<int> missing;
    for (int rank = 0; rank < roster.size(); ++rank) {
      if (!are_set({keys[rank]})) missing.push_back(rank);
    }
    if (!missing.empty()) session.time_out(fmt::format("{} {}", roster.describe(missing), purpose));
  }
  std::vector<std::string> texts;
  for (const auto& bytes : ask_store(session, [keys](c10d::Store& store) { return store.multiGet(keys); })) {
    texts.emplace_back(bytes.begin(), bytes.end());
  }
  return texts;
}

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string plain_message(const std::exception& error) {
  const auto* from_c10 = dynamic_cast<const c10::Error*>(&error);
  std::string_view text = from_c10 != nullptr ? from_c10->what_without_backtrace() : error.what();
  text = text.substr(0, text.find('\n'));
  if (const size_t end = text.find("] "); text.starts_with('[') && end != std::string_view::npos) {
    text.remove_prefix(end + 2);
  }
  return std::string(text.substr(0, text.find(". ")));
}

}  // namespace braid::detail
