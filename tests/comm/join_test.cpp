// Joining, with threads as the ranks. tests/python/test_joining.py has processes, on several hosts.

#include <braid/comm/join.h>

#include "support/network.h"
#include "tests/comm/users_group.h"
#include "tests/helpers/errors.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <future>

namespace braid::test {
namespace {

class Join : public ::testing::Test {
 protected:
  static void on_threads(int size, const std::function<void(int rank)>& body) {
    at::set_num_threads(1);
    std::vector<std::future<void>> ranks;
    for (int rank = 0; rank < size; ++rank) ranks.push_back(std::async(std::launch::async, body, rank));
    for (auto& rank : ranks) rank.get();
  }

  static void expect_working(const Group& group, int rank, int size) {
    EXPECT_EQ(group.rank(), rank);
    EXPECT_EQ(group.backend(), size == 1 ? Backend::Auto : Backend::Shm);
    const at::Tensor count = at::ones({1});
    group.all_reduce(count).wait();
    EXPECT_EQ(count.item<int>(), size);
  }

  const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  const InitOptions patient{.timeout = std::chrono::seconds(60)};
  const InitOptions hasty{.timeout = std::chrono::seconds(1)};
};

TEST_F(Join, OneStoreServesAnyNumberOfJoinsAndKeepsTheUsersKeys) {
  store->set("size", "the user's");
  for (const int size : {3, 1, 2}) {
    on_threads(size, [&](int rank) {
      const Group first = init_from_store(store, rank, size, patient);
      expect_working(init_from_store(store, rank, size, patient), rank, size);
      expect_working(first, rank, size);
      EXPECT_EQ(at::get_num_threads(), 1);
    });
  }
  EXPECT_EQ(store->get_to_str("size"), "the user's");
  for (const std::string& key : store->listKeys()) EXPECT_TRUE(key == "size" || key.starts_with("braid/")) << key;
}

TEST_F(Join, TheGroupOutlivesATcpStore) {
  detail::Descriptor listener = detail::listen_on(*detail::resolve("127.0.0.1", 0));
  const auto port = static_cast<uint16_t>(detail::bound_to(listener).second);
  on_threads(2, [&](int rank) {
    c10d::TCPStoreOptions options{.port = port, .isServer = rank == 0, .waitWorkers = false};
    if (rank == 0) options.masterListenFd = listener.release();
    const Group group = init_from_store(c10::make_intrusive<c10d::TCPStore>("127.0.0.1", options), rank, 2, patient);
    expect_working(group.split(0, "again"), rank, 2);
  });
}

TEST_F(Join, TheGroupOutlivesTheProcessGroup) {
  on_threads(2, [&](int rank) {
    const Group group = init_from_process_group(*users_gloo(store, "all", rank, 2), {.backend = Backend::Gloo});
    EXPECT_EQ(group.split(0, "again").all_gather_text(std::to_string(rank)), std::vector<std::string>({"0", "1"}));
  });
}

TEST_F(Join, ARankThatDoesNotComeIsNamed) {
  EXPECT_THAT([&] { init_from_store(store, 0, 2, hasty); }, throws<Error>("timed out", "rank 1 to join"));
}

TEST_F(Join, TheMonitorNamesAStalledRankAndTheOperation) {
  std::promise<void> over;
  on_threads(2, [&](int rank) {
    const Group group = init_from_store(store, rank, 2, {.timeout = std::chrono::seconds(2)});
    if (rank == 1) return over.get_future().wait();
    EXPECT_THAT([&] { group.gather(at::ones({2}), at::ones({1}), 0).wait(); },
                throws<Error>("rank 1 has stalled", "rank 0 for rank 1 in gather #"));
    over.set_value();
  });
}

TEST_F(Join, OneRanksBadOptionIsEveryRanksError) {
  on_threads(2, [&](int rank) {
    const auto gloo = users_gloo(store, "all", rank, 2);
    const auto join = [&] { init_from_broadcast(broadcast_of(gloo), rank, 2, {.interface = rank == 1 ? "eht9" : ""}); };
    EXPECT_THAT(join, throws("rank 1 cannot join", "no network interface 'eht9'"));
    expect_working(init_from_broadcast(broadcast_of(gloo), rank, 2, patient), rank, 2);
  });
}

TEST_F(Join, BadArgumentsAreRefused) {
  const auto idle = [](void*, size_t, int) {};
  c10d::ProcessGroup bare(0, 2);
  EXPECT_THAT([&] { init_from_store({}, 0, 2); }, throws("null store"));
  EXPECT_THAT([&] { init_from_store(store, 2, 2); }, throws("rank 2 of 2 ranks"));
  EXPECT_THAT([&] { init_from_process_group(bare); }, throws("no backend"));
  EXPECT_THAT([&] { init_from_broadcast(nullptr, 0, 2); }, throws("empty function"));
  EXPECT_THAT([&] { init_from_broadcast(idle, 0, 0); }, throws("rank 0 of 0 ranks"));
  EXPECT_THAT([&] { init_from_broadcast(idle, 0, 2); }, throws("rank 0 did not get the data of rank 1"));
  EXPECT_THAT([&] { init_from_broadcast(idle, 0, 1, {.threads = -1}); }, throws("threads is -1"));
}

}  // namespace
}  // namespace braid::test
