#include <braid/comm/future.h>
#include <braid/comm/init.h>

#include "support/cgroup.h"
#include "support/cores.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/temp_folder.h"

#include <unistd.h>

#include <climits>
#include <fstream>

namespace braid::test {
namespace {

TEST(Future, RunsContinuationsOnceInTheThreadThatWaits) {
  std::string log;
  const Future future =
      Future([&] { log += "a"; }).then([&] { return Future([&] { log += "b"; }); }).then([&] { log += "c"; });
  EXPECT_EQ(log, "");
  future.wait();
  Future(future).wait();
  EXPECT_EQ(log, "abc");
}

TEST(Future, AllWaitsForEveryOneAndThrowsTheFirstFailure) {
  std::string log;
  const Future all = Future::all({Future([] { throw Error("first"); }).then([&] { log += "skipped"; }),
                                  Future([] { throw Error("second"); }), Future([&] { log += "waited"; })});
  EXPECT_THAT([&] { all.wait(); }, throws<Error>("first"));
  EXPECT_THAT([&] { all.wait(); }, throws<Error>("first"));
  EXPECT_EQ(log, "waited");
}

TEST(Future, WrapsTheFuturesOfTheStandardLibraryAndOfLibTorch) {
  const Future standard(std::async(std::launch::async, [] { throw Error("from a thread"); }));
  EXPECT_THAT([&] { standard.wait(); }, throws<Error>("from a thread"));
  const auto torch = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
  torch->setError(std::make_exception_ptr(Error("from LibTorch")));
  EXPECT_THAT([&] { Future(torch).wait(); }, throws<Error>("from LibTorch"));
}

TEST(Cores, QuotaIsTheTightestOfAGroupAndItsAncestors) {
  const TempFolder root;
  std::filesystem::create_directories(root.path() / "pod/job");
  std::ofstream(root.path() / "pod/job/cpu.max") << "max 100000\n";
  EXPECT_EQ(detail::core_quota(detail::cgroup_levels(root.path(), "/pod/job")), INT_MAX);
  std::ofstream(root.path() / "pod/cpu.max") << "350000 100000\n";
  EXPECT_EQ(detail::core_quota(detail::cgroup_levels(root.path(), "/pod/job")), 3);
  std::ofstream(root.path() / "cpu.cfs_quota_us") << "50000\n";
  std::ofstream(root.path() / "cpu.cfs_period_us") << "100000\n";
  EXPECT_EQ(detail::core_quota(detail::cgroup_levels(root.path(), "/pod/job")), 1);
}

TEST(Init, SurvivesAnEmptyOpenMpNoteWithItsProcessId) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, in which OpenMP has not started.
  const auto start = [] {
    std::ofstream(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid())).close();
    init();
    std::_Exit(0);
  };
  EXPECT_EXIT(start(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace braid::test
