#include "tests/helpers/ranks.h"

#include "comm/connection.h"
#include "support/cores.h"

#include <ATen/Parallel.h>
#include <gtest/gtest-spi.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace braid::test {
namespace {

struct Rank {
  std::shared_ptr<detail::Session> session = std::make_shared<detail::Session>();
  ::testing::TestPartResultArray results;
  std::exception_ptr exception;

  bool failed() const {
    for (int i = 0; i < results.size(); ++i) {
      if (results.GetTestPartResult(i).fatally_failed()) return true;
    }
    return exception != nullptr;
  }

  void report() const {
    for (int i = 0; i < results.size(); ++i) {
      const auto& result = results.GetTestPartResult(i);
      GTEST_MESSAGE_AT_(result.file_name(), result.line_number(), result.message(), result.type())
          << "on rank " << session->rank;
    }
  }
};

}  // namespace

void on_ranks(int size, const std::function<void(Group world)>& body, Backend backend,
              std::chrono::duration<double> timeout) {
  on_cluster({std::vector<int>(size), backend, timeout}, body);
}

void on_cluster(const Cluster& cluster, const std::function<void(Group world)>& body) {
  const auto size = static_cast<int>(cluster.hosts.size());
  at::set_num_threads(1);
  static const int cores = detail::usable_cores();
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<Rank> ranks(size);
  std::atomic<Rank*> first_to_fail = nullptr;

  const auto run = [&](Rank& rank) {
    using Reporter = ::testing::ScopedFakeTestPartResultReporter;
    const Reporter reporter(Reporter::INTERCEPT_ONLY_CURRENT_THREAD, &rank.results);
    at::init_num_threads();
    Group world;
    try {
      world = detail::join(rank.session);
      body(world);
    } catch (...) {
      rank.exception = std::current_exception();
    }
    if (Rank* none = nullptr; rank.failed() && first_to_fail.compare_exchange_strong(none, &rank)) {
      for (const Rank& other : ranks) other.session->aborted = true;
    }
  };

  std::vector<std::thread> threads;
  for (Rank& rank : ranks) {
    detail::Session& session = *rank.session;
    session.rank = static_cast<int>(threads.size());
    session.size = size;
    session.options = {.backend = cluster.backend, .timeout = cluster.timeout, .device = cluster.device};
    session.hosts = cluster.hosts;
    session.store = store;
    session.may_spin = size <= cores;
    session.grace = std::chrono::milliseconds(250);
    if (cluster.prepare) cluster.prepare(session);
    threads.emplace_back(run, std::ref(rank));
  }
  for (auto& thread : threads) thread.join();

  if (const Rank* cause = first_to_fail) {
    cause->report();
    if (cause->exception) std::rethrow_exception(cause->exception);
  } else {
    for (const Rank& rank : ranks) rank.report();
  }
}

}  // namespace braid::test
