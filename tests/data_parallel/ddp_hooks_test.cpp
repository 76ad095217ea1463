#include "tests/data_parallel/ddp_fixture.h"

#include <atomic>
#include <future>

namespace braid::test {
namespace {

using namespace std::chrono_literals;

constexpr std::array kPositions{HookPosition::BeforeForward, HookPosition::AfterForward};

TEST(GradientHooks, SixteenBitsHalveTheTraffic) {
  on_ranks(2, [](const Group& world) {
    MlpStack reference(1);
    loss_of(reference(rows(world.rank(), 0))).backward();
    average_by_hand(*reference, world);
    // Two roundings, each of half a unit in the last place.
    for (const auto& [hook, tolerance] : {std::pair{&fp16_hook, 0x1p-10}, {&bf16_hook, 0x1p-7}}) {
      MlpStack model(1);
      DataParallel ddp(model, world, {.gradient_hook = hook});
      const CommCounter counter;
      loss_of(model(rows(world.rank(), 0))).backward();
      EXPECT_EQ(counter.total(), (CommCounter::Tally{.count = 2, .bytes = (kMlpBytes / 2) + 6 + 64}));
      expect_gradients(ddp.parameters(), parameters(*reference), tolerance);
    }
  });
}

TEST(GradientHooks, AFailedFutureThrowsFromBackward) {
  MlpStack model(1);
  const auto fail = [](const GradientBucket& /*bucket*/) { return Future([] { throw Error("link down"); }); };
  DataParallel ddp(model, Group(), {.gradient_hook = fail});
  EXPECT_THAT([&] { loss_of(model(rows(0, 0))).backward(); }, throws<Error>("link down"));
}

// A matrix and a vector under PowerSGD, whose gradients are whatever a test wants them to be.
struct Compressed {
  Compressed(const Group& world, const PowerSgdOptions& options)
      : ddp(model, world, {.gradient_hook = power_sgd_hook(options)}) {}

  at::Tensor reduce(const at::Tensor& gradient) {
    model.zero_grad();
    ((matrix * gradient.view_as(matrix)).sum() + (vector * gradient[0]).sum()).backward();
    return matrix.grad().flatten(1).clone();
  }

  AnyForward model;
  at::Tensor matrix =
      model.register_parameter("matrix", torch::zeros({20, 3, 2, 4}).contiguous(at::MemoryFormat::ChannelsLast));
  at::Tensor vector = model.register_parameter("vector", torch::zeros({24}));
  DataParallel<AnyForward> ddp;
};

TEST(PowerSgd, IsExactAtFirstAndForGradientsOfItsRank) {
  on_ranks(2, [](const Group& world) {
    Compressed compressed(world, {.rank = 2, .start_step = 1});
    const auto full = [](int rank) { return random({20, 24}, rank); };
    EXPECT_TRUE(close(compressed.reduce(full(world.rank())), (full(0) + full(1)) / 2));

    const auto rank_one = [](int rank) { return at::outer(random({20}, rank), random({24}, rank + 2)); };
    const CommCounter counter;
    EXPECT_TRUE(close(compressed.reduce(rank_one(world.rank())), (rank_one(0) + rank_one(1)) / 2, 1e-4));
    EXPECT_TRUE(close(compressed.vector.grad(), (rank_one(0) + rank_one(1))[0] / 2));
    EXPECT_EQ(counter.total(), (CommCounter::Tally{.count = 3, .bytes = (4 * ((2 * (20 + 24)) + 24)) + 2 + 64}));
  });
}

TEST(PowerSgd, SendsWhatItLeftOutInLaterSteps) {
  on_ranks(3, [](const Group& world) {
    Compressed compressed(world, {.rank = 2, .start_step = 0});
    const at::Tensor mean = (random({20, 24}, 0) + random({20, 24}, 1) + random({20, 24}, 2)) / 3;
    at::Tensor sent = compressed.reduce(random({20, 24}, world.rank()));
    EXPECT_FALSE(close(sent, mean, 0.5));
    for (int step = 1; step < 10; ++step) sent += compressed.reduce(torch::zeros({20, 24}));
    EXPECT_TRUE(close(sent, mean, 1e-3)) << "ten steps of rank 2 carry a matrix of rank 20";
    EXPECT_TRUE(same_on_all_ranks(sent, world));
  });
}

TEST(PowerSgd, RecoversFromGradientsOfZeroAndInfinity) {
  Compressed compressed(Group(), {.start_step = 0});
  const at::Tensor gradient = at::outer(torch::arange(20.0F), torch::arange(24.0F)).to(at::kFloat);
  EXPECT_EQ(compressed.reduce(gradient * 0).count_nonzero().item<int>(), 0);
  EXPECT_TRUE(close(compressed.reduce(gradient), gradient));
  EXPECT_FALSE(compressed.reduce((gradient + 1) / 0).isfinite().any().item<bool>());
  EXPECT_TRUE(close(compressed.reduce(gradient), gradient));
  EXPECT_THAT([] { power_sgd_hook({.rank = 0}); }, throws("rank >= 1"));
}

TEST(Buffers, FollowRankZeroUnlessAskedNotTo) {
  on_ranks(2, [](const Group& world) {
    torch::nn::Sequential reference = normalized_net();
    reference->forward(rows(0, 0));
    for (const bool broadcast : {true, false}) {
      torch::nn::Sequential model = normalized_net();
      running_mean(model).fill_(world.rank());
      DataParallel ddp(model, world, {.broadcast_buffers = broadcast});
      EXPECT_TRUE(same_on_all_ranks(running_mean(model), world));

      const CommCounter counter;
      loss_of(model->forward(rows(world.rank(), 0))).backward();
      EXPECT_EQ(running_mean(model).equal(running_mean(reference)), broadcast || world.rank() == 0);
      model->eval();
      if (world.rank() == 1) ddp(rows(0, 1));
      EXPECT_EQ(counter.count("world", Operation::Broadcast), broadcast ? 1 : 0);
    }
  });
}

TEST(BufferHooks, ReplaceTheBroadcast) {
  on_ranks(2, [](const Group& world) {
    torch::nn::Sequential model = normalized_net();
    torch::nn::Sequential reference = normalized_net();
    DataParallel ddp(model, world);
    ddp.add_buffer_hook(mean_of_statistics(world));
    EXPECT_THAT([&] { model->forward(rows(0, 0)).sum().backward(); }, throws("buffer hook", "ddp(input)"));
    reference->forward(rows(0, 0));

    const CommCounter counter;
    loss_of(ddp(rows(world.rank(), 1))).backward();
    EXPECT_EQ(counter.count("world", Operation::Broadcast), 0);
    EXPECT_EQ(all_reduces(counter), 3);
    reference->forward(torch::cat({rows(0, 1), rows(1, 1)}));
    EXPECT_TRUE(close(running_mean(model), running_mean(reference)));
  });
}

TEST(BufferHooks, RunOnTheChosenSideOfForwardAndMayWriteWhatItSaved) {
  torch::nn::Sequential model = normalized_net();
  DataParallel ddp(model, Group());
  std::vector<int> batches_seen;
  for (const HookPosition position : {HookPosition::AfterForward, HookPosition::BeforeForward}) {
    const auto hook = [&](const NamedTensors& buffers) {
      batches_seen.push_back(buffers.at("1.num_batches_tracked").item<int>());
      buffers.at("1.running_mean").fill_(7);
      return std::vector<Future>();
    };
    ddp.add_buffer_hook(hook, position);
  }
  loss_of(ddp(rows(0, 0))).backward();
  EXPECT_THAT(batches_seen, ::testing::ElementsAre(0, 1));
  EXPECT_TRUE(running_mean(model).eq(7).all().item<bool>());
}

TEST(BufferHooks, BackwardRunsWhileAFutureIsPendingAndEndsAfterIt) {
  for (const HookPosition position : kPositions) {
    on_ranks(2, [position](const Group& world) {
      torch::nn::Sequential model = normalized_net();
      DataParallel ddp(model, world);
      std::promise<void> input_reached;
      std::promise<void> backward_returned;
      std::atomic<bool> done = false;
      // The work cannot end before backward has reached the input, and then gives backward the chance to return early.
      const std::shared_future<void> work = std::async(std::launch::async, [&] {
        EXPECT_EQ(input_reached.get_future().wait_for(30s), std::future_status::ready);
        EXPECT_EQ(backward_returned.get_future().wait_for(100ms), std::future_status::timeout);
        done = true;
      });
      ddp.add_buffer_hook([&](const NamedTensors& /*buffers*/) { return std::vector{Future(work)}; }, position);

      const at::Tensor input = rows(world.rank(), 0).requires_grad_();
      input.register_hook([&](const at::Tensor& /*gradient*/) {
        EXPECT_FALSE(done);
        input_reached.set_value();
      });
      loss_of(ddp(input)).backward();
      EXPECT_TRUE(done);
      backward_returned.set_value();
    });
  }
}

// Returns two futures, each of which counts itself when it is waited for.
BufferHook counting_hook(int& settled) {
  return [&settled](const NamedTensors& /*buffers*/) {
    return std::vector{Future([&settled] { ++settled; }), Future([&settled] { ++settled; })};
  };
}

TEST(BufferHooks, FuturesOfSeveralHooksAndForwardsAccumulate) {
  torch::nn::Sequential model = normalized_net();
  DataParallel ddp(model, Group());
  int settled = 0;
  for (const HookPosition position : kPositions) ddp.add_buffer_hook(counting_hook(settled), position);
  ddp.add_buffer_hook(counting_hook(settled));
  for (const bool local : {true, false}) {
    settled = 0;
    const auto scope = ddp.no_sync(local);
    const at::Tensor loss = loss_of(ddp(rows(0, 0))) + loss_of(ddp(rows(0, 1)));
    EXPECT_EQ(settled, 0);
    loss.backward();
    EXPECT_EQ(settled, 12);
  }
}

TEST(BufferHooks, AreSettledWithoutBackward) {
  for (const HookPosition position : kPositions) {
    int settled = 0;
    {
      torch::nn::Sequential model = normalized_net();
      DataParallel ddp(model, Group());
      ddp.add_buffer_hook(counting_hook(settled), position);
      ddp(rows(0, 0));
      {
        const at::NoGradGuard no_grad;
        ddp(rows(0, 0));
      }
      EXPECT_EQ(settled, 2);
      model->eval();
      ddp(rows(0, 0));
      EXPECT_EQ(settled, 4);
    }
    EXPECT_EQ(settled, 6) << "the wrapper's end settles the training forward's";
  }
}

TEST(BufferHooks, AFailedFutureThrowsFromBackwardOnceAndTheOthersAreStillSettled) {
  for (const HookPosition position : kPositions) {
    torch::nn::Sequential model = normalized_net();
    DataParallel ddp(model, Group());
    bool broken = true;
    const auto hook = [&](const NamedTensors& /*buffers*/) {
      const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
      broken ? future->setError(std::make_exception_ptr(Error("link down"))) : future->markCompleted();
      return std::vector{Future(future)};
    };
    int settled = 0;
    ddp.add_buffer_hook(hook, position);
    ddp.add_buffer_hook(counting_hook(settled), position);

    const at::Tensor loss = loss_of(ddp(rows(0, 0)));
    EXPECT_THAT([&] { loss.backward(); }, throws<Error>("link down"));
    EXPECT_EQ(settled, 2);
    broken = false;
    loss_of(ddp(rows(0, 0))).backward();
    broken = true;
    model->eval();
    EXPECT_THAT([&] { ddp(rows(0, 0)); }, throws<Error>("link down"));
  }
}

}  // namespace
}  // namespace braid::test
