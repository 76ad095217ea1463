// The mock finds each kind of fault that it is for, and accepts the same program once that has its wait.

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/mock/ranks.h"
#include "torch_internals/device.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <latch>

namespace braid::test {
namespace {

void make_wait(c10::Stream waiter, c10::Stream awaited) {
  c10::Event event(awaited.device_type());
  event.record(awaited);
  event.block(waiter);
}

TEST(Mock, AReadMustWaitForTheWriteOfAnotherStream) {
  const auto run = [](bool waits) {
    on_mock(1, [&](const Group& world) {
      const c10::Stream side = detail::high_priority_stream(world.device());
      const c10::Stream compute = detail::current_stream(world.device());
      const at::Tensor values = at::ones({4}, world.device());
      if (waits) make_wait(side, compute);
      const c10::StreamGuard on_side(side);
      EXPECT_EQ(values.sum().item<float>(), 4);
    });
  };
  run(true);
  EXPECT_THAT([&] { run(false); },
              throws<std::runtime_error>("race on GPU 0: aten::sum", "aten::fill_ on the default stream"));
}

TEST(Mock, StreamsMayWriteDifferentPartsOfOneTensor) {
  on_mock(1, [](const Group& world) {
    const at::Tensor values = at::empty({2, 4}, world.device());
    const c10::Stream side = detail::high_priority_stream(world.device());
    values[0].fill_(1);
    {
      const c10::StreamGuard on_side(side);
      values[1].fill_(2);
    }
    make_wait(detail::current_stream(world.device()), side);
    EXPECT_EQ(values.sum().item<float>(), 12);
  });
}

TEST(Mock, MemoryThatAnotherStreamUsesMustBeRecordedBeforeItIsFreed) {
  const auto run = [](bool records) {
    on_mock(1, [&](const Group& world) {
      const c10::Stream side = detail::high_priority_stream(world.device());
      const at::Tensor values = at::empty({4}, world.device());
      const c10::StreamGuard on_side(side);
      values.zero_();
      if (records) detail::record_stream(values, side);
    });
  };
  run(true);
  EXPECT_THAT([&] { run(false); },
              throws<std::runtime_error>("goes back to the pool of the default stream", "aten::zero_"));
}

TEST(Mock, EachStreamHasItsOwnPool) {
  on_mock(1, [](const Group& world) {
    const auto next_address = [&] { return at::empty({4}, world.device()).const_data_ptr(); };
    const void* const first = next_address();
    EXPECT_EQ(next_address(), first);
    const c10::StreamGuard on_side(detail::high_priority_stream(world.device()));
    EXPECT_NE(next_address(), first);
  });
}

TEST(Mock, KernelsWaitBehindAReceiveWhileTheHostGoesOn) {
  std::latch launched(1);
  on_mock(2, [&](const Group& world) {
    const at::Tensor values = at::full({4}, world.rank() == 0 ? 0 : 3, at::dtype(at::kFloat).device(world.device()));
    for (const bool first : {true, false}) {
      if (world.rank() == 1 && !first) launched.wait();
      (world.rank() == 0 ? world.recv(values, 1) : world.send(values.mul_(2), 0)).wait();
      const at::Tensor result = values.cumsum(0).cos().flip(0);
      if (world.rank() == 0 && !first) {
        EXPECT_GE(mock::unfinished_kernels(0), 4);
        launched.count_down();
      }
      EXPECT_TRUE(close(result.cpu(), at::full({4}, first ? 6.0 : 12.0).cumsum(0).cos().flip(0)));
    }
  });
}

TEST(Mock, AKernelsFirstUseBehindASendThatIsReceivedLaterIsADeadlock) {
  const auto run = [](bool receives_first) {
    on_mock(2, [&](const Group& world) {
      const int peer = 1 - world.rank();
      const at::Tensor own = at::ones({4}, world.device());
      const at::Tensor theirs = at::empty_like(own);
      const Future sent = world.send(own, peer);
      const Future received = receives_first ? world.recv(theirs, peer) : Future();
      const at::Tensor sines = own.sin();
      Future::all({sent, receives_first ? received : world.recv(theirs, peer)}).wait();
    });
  };
  run(true);
  EXPECT_THAT([&] { run(false); },
              throws<std::runtime_error>("deadlock: ", "host of GPU 0 (it needs an idle GPU to launch aten::sin)",
                                         "nccl::send on stream", "host of GPU 1"));
}

TEST(Mock, CollectivesOfTwoGroupsInOppositeOrdersAreADeadlock) {
  const auto crosswise = [](const Group& world) {
    std::array groups = {world, world.split(0, "other")};
    const at::Tensor values = at::ones({4}, world.device());
    for (const Group& group : groups) group.all_reduce(values).wait();
    if (world.rank() == 1) std::ranges::reverse(groups);
    for (const Group& group : groups) group.all_reduce(values).wait();
    values.cpu();
  };
  EXPECT_THAT([&] { on_mock(2, crosswise); },
              throws<std::runtime_error>("deadlock: nccl::all_reduce", "GPU 0", "GPU 1"));
}

TEST(Mock, ACycleThroughAWaitForAnotherHostIsDescribedOnceItHasTimedOut) {
  const auto crosswise = [](const Group& world) {
    const Group hosts = world.split(0, "hosts");
    const at::Tensor values = at::ones({4}, world.device());
    world.all_reduce(values).wait();
    if (world.rank() == 1) hosts.barrier().wait();
    world.all_reduce(values).wait();
    values.cpu();
    if (world.rank() == 0) hosts.barrier().wait();
  };
  EXPECT_THAT([&] { on_mock(2, crosswise, {}, {.timeout = std::chrono::seconds(2)}); }, throws<Error>("timed out"));
  EXPECT_THAT(mock::report().stalls,
              ::testing::ContainsRegex("host of GPU 0 .* nccl::all_reduce .* host of GPU 1 .it is busy"));
}

TEST(Mock, TensorsOfTheCpuDoNotMixWithItsOwn) {
  const auto mix = [](const Group& world) { at::ones({2}, world.device()).dot(at::ones({2})); };
  EXPECT_THAT([&] { on_mock(1, mix); }, throws<c10::Error>("got tensors of the CPU and of a GPU"));
}

}  // namespace
}  // namespace braid::test
