// All of this runs on the device that BRAID_TEST_DEVICE names: on GPUs if that is cuda, and otherwise on a mock.

#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/init.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/nn/dropout.h>

#include "run/verify.h"
#include "support/place.h"
#include "tests/device/mock.h"
#include "tests/device/mock_nccl.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/train/job_folder.h"

#include <torch/nn/modules/linear.h>

#include <thread>

namespace braid::test {
namespace {

bool on_gpus() { return detail::variable("BRAID_TEST_DEVICE") == "cuda"; }

class Device : public ::testing::Test {
 protected:
  void SetUp() override {
    if (on_gpus() && !cuda_available()) GTEST_SKIP() << "there is no GPU, or this build has no BRAID_CUDA";
  }

  /// With `Auto`, ranks that have a device each use NCCL or its mock. With `Shm` or `Gloo` they copy through the host.
  static void on_devices(int64_t ranks, const std::function<void(Group)>& body, Backend backend = Backend::Auto,
                         std::chrono::duration<double> timeout = std::chrono::seconds(60)) {
    on_cluster({.hosts = std::vector<int>(ranks),
                .backend = backend,
                .timeout = timeout,
                .device = on_gpus() ? at::kCUDA : mock_device(),
                .prepare = on_gpus() ? nullptr : use_mock_nccl},
               body);
  }

  static void expect_plain_steps(const std::string& options, const char* model = JobFolder::kLlama,
                                 double tolerance = 1e-4) {
    SCOPED_TRACE(options);
    const JobFolder folder(model);
    const train::Job job = folder.open("--training.global_batch 5 " + options);
    const auto body = [&](const Group& world) {
      train::Verifier verifier(job, world);
      for (const Parameter& parameter : verifier.parameters()) EXPECT_EQ(parameter.local().device(), world.device());
      for (int step = 0; step < 2; ++step) {
        const train::StepComparison found = verifier.step();
        EXPECT_TRUE(found.agrees(tolerance))
            << options << ": " << found.errors[0].name << " " << found.errors[0].relative;
      }
    };
    on_devices(job.config.ranks(), body);
    if (job.config.ranks() > 1) on_devices(job.config.ranks(), body, Backend::Shm);
  }
};

TEST_F(Device, RanksWithAGpuEachUseNccl) {
  if (on_gpus() && at::detail::getCUDAHooks().deviceCount() < 2) GTEST_SKIP() << "it needs two GPUs";
  on_devices(2, [](const Group& world) { EXPECT_EQ(world.backend(), Backend::Nccl); });
}

TEST_F(Device, ACollectiveMayMixItsTensorsWithTheCpus) {
  for (const Backend backend : {Backend::Auto, Backend::Gloo}) {
    on_devices(
        2,
        [](const Group& world) {
          const int peer = 1 - world.rank();
          const auto own = [&] { return at::full({3, 2}, world.rank() + 1.0, world.device()).t(); };
          const Tensors sums = {own(), own().cpu(), own().to(at::kBFloat16)};
          const at::Tensor gathered = at::empty({4, 3}, world.device());
          const Tensors received = {own(), own().cpu()};
          Future::all({world.all_reduce(sums), world.all_gather(gathered, own()),
                       world.send_batch({own(), own().cpu()}, peer), world.recv_batch(received, peer)})
              .wait();
          for (const at::Tensor& sum : sums) EXPECT_TRUE(sum.eq(3).all().item<bool>());
          for (const at::Tensor& theirs : received) EXPECT_TRUE(theirs.eq(peer + 1).all().item<bool>());
          EXPECT_TRUE(gathered.cpu().equal(at::cat({at::ones({2, 3}), at::full({2, 3}, 2.0)})));
        },
        backend);
  }
}

TEST_F(Device, AnAllToAllMayBeUneven) {
  on_devices(2, [](const Group& world) {
    const bool first = world.rank() == 0;
    const at::Tensor output = at::empty({first ? 4 : 2}, world.device());
    world
        .all_to_all(output, (at::arange(3.0) + (10 * world.rank())).to(world.device()), {first ? 2 : 1, first ? 2 : 1},
                    {2, 1})
        .wait();
    EXPECT_TRUE(output.cpu().equal(first ? at::tensor({0.F, 1.F, 10.F, 11.F}) : at::tensor({2.F, 12.F})));
  });
}

TEST_F(Device, RanksThatDisagreeOnASizeAreTold) {
  if (on_gpus()) GTEST_SKIP() << "it would leave kernels on the GPUs that never end";
  const auto own = [](const Group& world) { return at::zeros({2L + (2L * world.rank())}, world.device()); };
  const std::vector<std::function<Future(const Group&)>> calls = {
      [&](const Group& world) { return world.all_reduce(own(world)); },
      [&](const Group& world) { return world.all_to_all(own(world), own(world)); },
      [&](const Group& world) { return world.rank() == 0 ? world.send(own(world), 1) : world.recv(own(world), 0); }};
  for (const auto& call : calls) {
    EXPECT_THAT([&] { on_devices(2, [&](const Group& world) { call(world).wait(); }); },
                throws<Error>("ranks disagree", "8 bytes"));
  }
}

TEST_F(Device, AnOperationThatIsStuckOnItIsNamed) {
  if (on_gpus()) GTEST_SKIP() << "only the mock can be made to hang";
  const auto keep_asking = [](const Group& world) {
    world.all_reduce(at::zeros({1}, world.device())).wait();
    for (int i = 0; i < 1000; ++i) {
      world.broadcast(at::zeros({1}, world.device()), 0).wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  };
  mock_is_stuck() = true;
  EXPECT_THAT([&] { on_devices(2, keep_asking, Backend::Auto, std::chrono::seconds(2)); },
              throws<Error>("timed out after 2 s", "its GPU to finish all_reduce in group 'world'"));
  mock_is_stuck() = false;
}

TEST_F(Device, EveryAxisGivesThePlainGradients) {
  expect_plain_steps("");
  expect_plain_steps("--parallel.dp_replicate 2 --parallel.dp_shard 2 --training.microbatch 1");
  expect_plain_steps("--parallel.pp 2 --parallel.dp_shard 2 --parallel.tp 2 --model.tie_embeddings true");
  expect_plain_steps("--parallel.pp 2 --parallel.schedule ZBVZeroBubble --training.recompute selective");
  expect_plain_steps("--parallel.pp 3 --parallel.schedule Interleaved1F1B --model.layers 6");
  expect_plain_steps("--parallel.pp 2 --parallel.split_mode tracer");
  expect_plain_steps("--parallel.dp_shard 2 --training.dtype bfloat16 --training.recompute full", JobFolder::kLlama,
                     0.1);
  expect_plain_steps("--parallel.pp 2 --parallel.tp 2", JobFolder::kGpt2);
}

TEST_F(Device, DropoutHasTheMaskOfTheCpu) {
  on_devices(1, [](const Group& world) {
    const Dropout dropout(0.3, "name");
    for (const at::Tensor& input : {random({5}, 1), random({5, 7}, 2), random({5, 3, 4, 6}, 3)}) {
      const at::Tensor keys = sample_keys(9, 100, 5);
      EXPECT_TRUE(close(dropout->forward(input.to(world.device()), keys).cpu(), dropout->forward(input, keys)));
    }
  });
}

TEST_F(Device, DdpGivesTheMeanGradient) {
  torch::nn::Linear plain(4, 3);
  randomize(*plain, 0);
  const at::Tensor inputs = random({2, 5, 4}, 1);
  plain(inputs).square().mean().backward();
  on_devices(2, [&](const Group& world) {
    torch::nn::Linear net(4, 3);
    randomize(*net, 0);
    net->to(world.device());
    DataParallel model(net, world);
    model(inputs[world.rank()].to(world.device())).square().mean().backward();
    EXPECT_TRUE(close(net->weight.grad().cpu(), plain->weight.grad()));
  });
}

TEST_F(Device, ItsCheckpointResumesOnTheCpuAndBack) {
  const JobFolder folder;
  const train::Job job = folder.open("--parallel.dp_shard 2");
  std::array<std::vector<double>, 2> losses;
  const auto take_step = [&](int step, std::vector<double>& curve) {
    return [&, step](const Group& world) {
      train::Trainer trainer(job, world);
      const std::string run = &curve == losses.data() ? "mixed" : "plain";
      Checkpoints checkpoints(folder / run, world);
      if (!checkpoints.resume(trainer.state())) trainer.start();
      const double loss = trainer.step().loss;
      trainer.check_state_is_finite();
      checkpoints.save(trainer.state(), step);
      if (world.rank() == 0) curve.push_back(loss);
    };
  };
  for (int step = 1; step <= 4; ++step) {
    step == 2 ? on_ranks(2, take_step(step, losses[0])) : on_devices(2, take_step(step, losses[0]));
    on_ranks(2, take_step(step, losses[1]));
    EXPECT_NEAR(losses[0].back(), losses[1].back(), 1e-4);
  }
}

TEST_F(Device, TheHostReadsNothingBeforeTheGradientsAreComplete) {
  if (on_gpus()) GTEST_SKIP() << "only the mock counts reads";
  for (const char* model : {JobFolder::kLlama, JobFolder::kGpt2}) {
    const JobFolder folder(model);
    const train::Job job = folder.open("--training.microbatch 2 --training.dtype bfloat16 --training.recompute full");
    on_devices(1, [&](const Group& world) {
      train::Trainer trainer(job, world);
      trainer.start();
      trainer.step();
      reads_from_mock() = 0;
      trainer.step();
      EXPECT_EQ(reads_from_mock(), 2) << "the norm and the loss";
    });
  }
}

}  // namespace
}  // namespace braid::test
