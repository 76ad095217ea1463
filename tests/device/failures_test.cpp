// What fails on GPUs fails with its cause, and leaves no kernel behind.

#include <braid/checkpoint/checkpoint.h>

#include "comm/nccl/backend.h"
#include "comm/nccl/environment.h"
#include "comm/nccl/watchdog.h"
#include "monitor/monitor.h"
#include "plan/command.h"
#include "support/place.h"
#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/mock/ranks.h"
#include "tests/train/job_folder.h"

#include <c10/util/ScopeExit.h>

#include <latch>

namespace braid::test {
namespace {

TEST(Nccl, IsChosenForRanksThatHaveAGpuEach) {
  on_mock(2, [](const Group& world) { EXPECT_EQ(world.backend(), Backend::Nccl); });
}

TEST(Nccl, RanksThatDisagreeOnASizeAreToldAndTheirKernelsEnd) {
  using Call = std::function<Future(const Group&, const at::Tensor&)>;
  const std::vector<Call> calls = {
      [](const Group& world, const at::Tensor& own) { return world.all_reduce(own); },
      [](const Group& world, const at::Tensor& own) { return world.all_to_all(at::empty_like(own), own); },
      [](const Group& world, const at::Tensor& own) {
        return world.rank() == 0 ? world.send(own, 1) : world.recv(own, 0);
      }};
  for (const Call& call : calls) {
    for (const bool is_first : {true, false}) {
      const auto disagree = [&](const Group& world) {
        if (!is_first) call(world, at::zeros({2}, world.device())).wait();
        const at::Tensor own = at::zeros({2L + (2L * world.rank())}, world.device());
        call(world, own).wait();
        own.cpu();
        world.barrier().wait();
      };
      EXPECT_THAT([&] { on_mock(2, disagree); }, throws<Error>("ranks disagree", "8 bytes"));
      EXPECT_EQ(mock::unfinished_kernels(0) + mock::unfinished_kernels(1), 0);
    }
  }
}

TEST(Nccl, NoCheckpointHoldsTheResultOfCollectivesThatDidNotMatch) {
  const TempFolder folder;
  const auto mix_units = [&](const Group& world) {
    const std::array units = {world.tagged("first"), world.tagged("second")};
    const at::Tensor values = at::ones({4}, world.device());
    const Group savers = world.split(0, "savers");
    world.all_reduce(values).wait();
    units.at(world.rank()).all_reduce(values).wait();
    save_checkpoint(State().add("values", values), folder / "saved", savers);
  };
  EXPECT_THAT([&] { on_mock(2, mix_units); }, throws<Error>("ranks disagree", "'first'", "'second'"));
  EXPECT_FALSE(exists(folder / "saved"));
}

/// Rank 2 stalls, so that rank 1's GPU is stuck in their group, and rank 0's in the collective behind that one. Returns
/// the error that rank 0 gets once its host is free again.
std::string error_after_a_stall(bool with_monitors) {
  std::array<detail::Session*, 3> sessions{};
  std::latch noticed(2);
  std::string message;
  const auto stall = [&](const Group& world) {
    if (with_monitors) sessions.at(world.rank())->start_monitor(true, std::bind_front(&Group::all_gather_text, world));
    const Group upper = world.split(world.rank() > 0 ? 1 : 0, "upper");
    const Group lower = world.split(world.rank() < 2 ? 1 : 0, "lower");
    const at::Tensor values = at::ones({4}, world.device());
    for (const bool stalls : {false, true}) {
      if (stalls && world.rank() == 2) return noticed.wait();
      // So that rank 0, which is not waiting for the stalled rank itself, is the first to time out.
      if (stalls && world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(500));
      upper.all_reduce(values).wait();
      lower.all_reduce(values).wait();
      values.cpu();
    }
    const auto leave = c10::make_scope_exit([&] { noticed.count_down(); });
    EXPECT_EQ(mock::unfinished_kernels(world.rank()), 0);
    try {
      world.all_gather_text("what the aborted kernels have left must go nowhere");
    } catch (const Error& error) {
      if (world.rank() == 0) message = error.what();
    }
  };
  on_mock(3, stall, {}, {.timeout = std::chrono::seconds(3), .prepare = [&](detail::Session& session) {
                           sessions.at(session.rank) = &session;
                         }});
  return message;
}

TEST(Nccl, AnOperationThatIsStuckIsAbortedAndNamed) {
  EXPECT_THAT(error_after_a_stall(false),
              ::testing::HasSubstr("timed out after 3 s waiting for its GPU to finish all_reduce #2 of group 'lower'"));
}

TEST(Nccl, TheRankThatHoldsUpTheGpusIsNamed) {
  EXPECT_THAT(error_after_a_stall(true), ::testing::StartsWith("rank 2 has stalled"));
}

TEST(Nccl, ARankThatNeverComesToTheFirstOperationIsNamed) {
  for (const bool transfers : {false, true}) {
    std::latch ended(1);
    const auto stay_away = [&](const Group& world) {
      if (world.rank() == 1) return ended.wait();
      const auto leave = c10::make_scope_exit([&] { ended.count_down(); });
      const at::Tensor values = at::ones({4}, world.device());
      (transfers ? world.send(values, 1) : world.all_reduce(values)).wait();
    };
    EXPECT_THAT([&] { on_mock(2, stay_away, {}, {.timeout = std::chrono::seconds(1)}); },
                throws<Error>("timed out after 1 s waiting for rank 1"));
  }
}

TEST(Nccl, ANetworkThatDoesNotWorkIsNamed) {
  const auto on = [](mock::Options::Network network) {
    const auto reduce = [](const Group& world) {
      const at::Tensor values = at::ones({4}, world.device());
      world.all_reduce(values).wait();
      values.cpu();
      world.barrier().wait();
    };
    return [=] { on_mock(2, reduce, {.network = network}, {.timeout = std::chrono::seconds(2)}); };
  };
  using enum mock::Options::Network;
  EXPECT_THAT(on(NeverConnects), throws<Error>("timed out after 2 s waiting for NCCL to connect for all_reduce #1"));
  EXPECT_THAT(on(Fails), throws<Error>("got an error from NCCL in all_reduce #1"));
}

TEST(Nccl, AComparisonThatFailsLateIsFoundByASaveAndByTheWatchdog) {
  const TempFolder folder;
  std::array<detail::Session*, 2> sessions{};
  const auto compare_late = [&](const Group& world) {
    detail::Session& session = *sessions.at(world.rank());
    const auto disagreement = [] { return Future([] { throw Error("the ranks disagree"); }); };
    const auto comparison = std::make_shared<const Future>(disagreement());
    session.communicators->rely_on(comparison);
    EXPECT_THAT([&] { save_checkpoint(State(), folder / "saved", world); }, throws<Error>("disagree"));

    const std::shared_ptr<detail::Session> shared(std::shared_ptr<void>(), &session);
    const auto backend = detail::make_nccl_backend(detail::whole_job(shared), "late");
    session.communicators->add(backend);
    const auto launch = std::make_shared<detail::Launch>(detail::Request(), backend, mock::kDevice, disagreement());
    launch->is_enqueued = true;
    detail::Watchdog watchdog(shared);
    watchdog.watch(launch);
    watchdog.drain();
    EXPECT_THAT([&] { world.all_gather_text(""); }, throws<Error>("disagree"));
  };
  on_mock(2, compare_late, {}, {.prepare = [&](detail::Session& session) { sessions.at(session.rank) = &session; }});
}

TEST(Nccl, ARankThatThrowsAbortsWhatItHasInFlight) {
  const auto give_up = [](const Group& world) {
    const Group group = world.split(0, "inner");
    const at::Tensor values = at::ones({4}, world.device());
    group.all_reduce(values).wait();
    if (world.rank() == 1) return world.barrier().wait();
    group.all_reduce(values).wait();
    throw std::logic_error("the program's own error");
  };
  EXPECT_THROW(on_mock(2, give_up), std::logic_error);
  EXPECT_EQ(mock::unfinished_kernels(0), 0);
}

TEST(Nccl, ARankHasAbortedByTheTimeThatItMayReportItsFailure) {
  std::array<detail::Session*, 2> sessions{};
  std::latch reported(1);
  const auto fail = [&](const Group& world) {
    detail::Session& session = *sessions.at(world.rank());
    session.start_monitor(true, std::bind_front(&Group::all_gather_text, world));
    const at::Tensor values = at::ones({4}, world.device());
    world.all_reduce(values).wait();
    values.cpu();
    if (world.rank() == 1) return reported.wait();
    world.all_reduce(values).wait();
    EXPECT_EQ(mock::unfinished_kernels(0), 1);
    session.monitor->raise(detail::Alarm::Kind::Failure, "the program's own error");
    EXPECT_EQ(mock::unfinished_kernels(0), 0);
    reported.count_down();
  };
  on_mock(2, fail, {}, {.prepare = [&](detail::Session& session) { sessions.at(session.rank) = &session; }});
}

TEST(Nccl, AReceiveThatNobodyWantsDoesNotHoldUpTheEnd) {
  on_mock(2, [](const Group& world) {
    const at::Tensor values = at::ones({4}, world.device());
    (world.rank() == 0 ? world.send(values, 1) : world.recv(values, 0)).wait();
    if (world.rank() == 1) world.recv(values, 0);
  });
  EXPECT_EQ(mock::unfinished_kernels(1), 0);
}

TEST(Nccl, ListensOnLoopbackInAJobOnOneHostWhateverTheClusterSets) {
  for (const char* name : {"NCCL_SOCKET_IFNAME", "NCCL_COMM_ID", "NCCL_NET"}) setenv(name, "the cluster's", 1);
  detail::configure_nccl_network("192.0.2.1", "ib0");
  EXPECT_EQ(detail::variable("NCCL_SOCKET_IFNAME"), "=ib0");
  EXPECT_EQ(detail::variable("NCCL_NET"), "the cluster's");
  detail::configure_nccl_network("127.0.0.1", "ib0");
  EXPECT_EQ(detail::variable("NCCL_SOCKET_IFNAME"), "=lo");
  EXPECT_EQ(detail::variable("NCCL_NET"), "Socket");
  EXPECT_EQ(detail::variable("NCCL_COMM_ID"), "");
}

TEST(Gpus, APlanCountsThoseThatAreVisibleWithoutStartingCuda) {
  // In a process of its own, which has run no other test.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto count = [] {
    setenv("CUDA_VISIBLE_DEVICES", "4,5,7", 1);
    const int64_t ranks = train::ranks_to_plan_with(JobFolder().load("--parallel.auto 64"));
    std::_Exit(mock::has_started_cuda() ? 100 : static_cast<int>(ranks));
  };
  EXPECT_EXIT(count(), ::testing::ExitedWithCode(3), "");
}

}  // namespace
}  // namespace braid::test
