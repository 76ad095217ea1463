#include <braid/base/error.h>
#include <braid/base/network.h>
#include <braid/comm/rendezvous.h>

#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <map>
#include <thread>

namespace braid::detail {
namespace {

/// Tries `ready` at growing intervals, and returns false if the session's timeout passes first. LibTorch's own waits
/// retry only after half a second, and fill stderr when they time out.
template <typename Ready>
bool poll_until(const Session& session, const Ready& ready) {
  const auto deadline = session.deadline();
  for (std::chrono::microseconds pause(50); !ready(); pause = std::min(pause * 3 / 2, decltype(pause)(20'000))) {
    session.throw_if_aborted();
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

template <typename Use>
auto using_store(Session& session, const Use& use) {
  try {
    return use();
  } catch (const c10::Error& error) {
    session.fail(Alarm::Kind::Loss, fmt::format("rank {} lost the store, which rank 0 hosts, while joining the job: {}",
                                                session.rank, plain_message(error)));
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Store> open_store(Session& session, const std::string& host, int port, bool serve) {
  const std::string name = host == "localhost" ? "127.0.0.1" : host;
  const Addresses addresses = resolve(name, port);
  // A process that joins again finds its own server still there.
  static std::map<int, c10::intrusive_ptr<c10d::Store>> servers;
  if (serve && servers.contains(port)) return servers[port];
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.isServer = serve;
  options.waitWorkers = false;
  // Our own waits keep the timeout. Too short a one would make the store fail to reach itself, with a stack dump.
  options.timeout = std::max<std::chrono::milliseconds>(
      std::chrono::ceil<std::chrono::milliseconds>(session.options.timeout), std::chrono::seconds(5));
  if (serve && is_loopback(name)) {
    options.masterListenFd = listen_on(*addresses).release();
    if (options.masterListenFd < 0) {
      throw UsageError("cannot listen on {}:{}: {}. Choose another MASTER_PORT", host, port, system_reason());
    }
  }
  if (!serve &&
      !poll_until(session, [&] { return static_cast<bool>(connect_to(*addresses, std::chrono::seconds(2))); })) {
    throw Error("rank {} timed out after {:g} s waiting for rank 0 to listen on {}:{}", session.rank,
                session.options.timeout.count(), host, port);
  }
  // It would warn on every rank of an address that has no name.
  const auto restore = c10::make_scope_exit([level = FLAGS_caffe2_log_level] { FLAGS_caffe2_log_level = level; });
  FLAGS_caffe2_log_level = std::max(FLAGS_caffe2_log_level, c10::GLOG_ERROR);
  try {
    const auto store = c10::make_intrusive<c10d::TCPStore>(name, options);
    if (serve) servers[port] = store;
    return store;
  } catch (const std::exception& error) {
    session.fail(
        serve ? Alarm::Kind::Failure : Alarm::Kind::Loss,
        fmt::format("rank {} cannot open the store at {}:{}: {}", session.rank, host, port, plain_message(error)));
  }
}

void claim_rank(Session& session) {
  const std::string size = std::to_string(session.size);
  const std::vector<uint8_t> agreed = using_store(session, [&] {
    if (session.store->add(fmt::format("claims/{}", session.rank), 1) > 1) {
      throw UsageError("two processes have joined the job as rank {}; give each its own RANK", session.rank);
    }
    return session.store->compareSet("size", std::vector<uint8_t>(), std::vector<uint8_t>(size.begin(), size.end()));
  });
  if (!std::ranges::equal(agreed, size)) {
    throw UsageError("rank {} is in a job of {} ranks, but another in one of {}; give all the same WORLD_SIZE",
                     session.rank, size, std::string(agreed.begin(), agreed.end()));
  }
}

std::vector<std::string> exchange_in_store(const Roster& roster, const std::string& key, const std::string& text) {
  Session& session = *roster.session;
  c10d::Store& store = *session.store;
  const auto key_of = [&](int rank) { return fmt::format("{}/{}", key, rank); };
  std::vector<std::string> keys(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) keys[rank] = key_of(rank);

  return using_store(session, [&] {
    store.set(keys[roster.rank], text);
    if (!poll_until(session, [&] { return store.check(keys); })) {
      std::vector<int> missing;
      for (int rank = 0; rank < roster.size(); ++rank) {
        if (!store.check({keys[rank]})) missing.push_back(rank);
      }
      if (!missing.empty()) session.time_out(roster.describe(missing) + " to join the job");
    }
    std::vector<std::string> texts;
    for (const auto& bytes : store.multiGet(keys)) texts.emplace_back(bytes.begin(), bytes.end());
    return texts;
  });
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
