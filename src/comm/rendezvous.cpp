#include "comm/rendezvous.h"

#include <braid/error.h>

#include <c10/util/Logging.h>
#include <nlohmann/json.hpp>

#include <mutex>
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
  if (session.store_is_in_memory) return use(*session.store);
  try {
    return call_with_timeout(session, "rank 0, whose host has the store",
                             [store = session.store, use = std::move(use)] { return use(*store); });
  } catch (const c10::Error& error) {
    session.fail(Alarm::Kind::Loss, fmt::format("rank {} lost the store, which rank 0 hosts, while joining the job: {}",
                                                session.rank, plain_message(error)));
  }
}

/// Names the ranks that have not set their key. In a large job only the first ranks ask, and the others leave it to
/// them.
[[noreturn]] void time_out_for_missing(const Roster& roster, const std::function<std::string(int rank)>& key_of,
                                       const std::string& purpose) {
  Session& session = *roster.session;
  if (roster.rank >= session.most_eager_ranks)
    session.time_out(fmt::format("other ranks {}, which rank 0 names", purpose));
  const std::vector<int> missing = ask_store(session, [key_of, size = roster.size()](c10d::Store& store) {
    std::vector<int> ranks;
    for (int rank = 0; rank < size; ++rank) {
      if (!store.check({key_of(rank)})) ranks.push_back(rank);
    }
    return ranks;
  });
  session.time_out(fmt::format("{} {}", roster.describe(missing.empty() ? std::vector{0} : missing), purpose));
}

}  // namespace

NoTorchWarnings::NoTorchWarnings() { count_quiet_calls(1); }

NoTorchWarnings::~NoTorchWarnings() { count_quiet_calls(-1); }

bool poll_until(const Session& session, const std::function<bool()>& ready) {
  using std::chrono::microseconds;
  const auto deadline = session.deadline();
  // The pauses grow with the job, so that all ranks together ask rank 0's host at most 40,000 times a second at first,
  // and 10,000 times later.
  const microseconds shortest = session.size * microseconds(25);
  const microseconds longest = std::max(microseconds(20'000), 4 * shortest);
  for (microseconds pause = shortest; !ready(); pause = std::min(pause * 3 / 2, longest)) {
    if (RunningClock::now() > deadline) return false;
    for (const auto end = RunningClock::now() + pause; RunningClock::now() < end;) {
      session.throw_if_aborted();
      std::this_thread::sleep_for(std::min<microseconds>(pause, RunningClock::kReadEvery));
    }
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
  meet_in_store(job, prefix + "/present", kToJoin, offer);
  return prefix;
}

bool is_rank_claimed(Session& session) {
  try {
    return ask_store(session,
                     [key = fmt::format("claims/{}", session.rank)](c10d::Store& store) { return store.check({key}); });
  } catch (const Error&) {
    return true;
  }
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

std::string decide_in_store(const Roster& roster, const std::string& key, const std::string& text,
                            const Decision& decide, const std::string& purpose,
                            const std::function<void()>& meanwhile) {
  Session& session = *roster.session;
  const auto key_of = [key](int rank) { return fmt::format("{}/{}", key, rank); };
  const std::string count = key + "/count";
  const std::string answer = key + "/answer";
  ask_store(session, [own = key_of(roster.rank), text, count](c10d::Store& store) {
    store.set(own, text);
    store.add(count, 1);
  });

  std::optional<std::string> decided;
  const auto is_answered = [&] {
    decided = ask_store(session, [answer](c10d::Store& store) {
      return store.check({answer}) ? std::optional(store.get_to_str(answer)) : std::nullopt;
    });
    return decided.has_value();
  };
  const auto have_all_come = [&] {
    if (meanwhile) meanwhile();
    return ask_store(session, [count](c10d::Store& store) { return store.add(count, 0); }) >= roster.size();
  };
  if (!(roster.rank == 0 ? poll_until(session, have_all_come) : poll_until(session, is_answered)))
    time_out_for_missing(roster, key_of, purpose);
  if (decided) return *decided;

  std::vector<std::string> keys(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) keys[rank] = key_of(rank);
  std::vector<std::string> texts;
  for (const auto& bytes : ask_store(session, [keys](c10d::Store& store) { return store.multiGet(keys); }))
    texts.emplace_back(bytes.begin(), bytes.end());
  std::string decision = decide(texts);
  ask_store(session, [answer, decision](c10d::Store& store) { store.set(answer, decision); });
  return decision;
}

void meet_in_store(const Roster& roster, const std::string& key, const std::string& purpose,
                   const std::function<void()>& meanwhile) {
  decide_in_store(roster, key, "", [](const auto& /*texts*/) { return ""; }, purpose, meanwhile);
}

std::vector<std::string> exchange_in_store(const Roster& roster, const std::string& key, const std::string& text) {
  const auto pack = [](const std::vector<std::string>& texts) {
    const std::vector<uint8_t> bytes = nlohmann::json::to_msgpack(texts);
    return std::string(bytes.begin(), bytes.end());
  };
  return nlohmann::json::from_msgpack(decide_in_store(roster, key, text, pack));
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
