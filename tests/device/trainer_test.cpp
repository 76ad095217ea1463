// What the trainer does on GPUs alone: its defaults, offloading, reproducible mode and traces.

#include "run/trainer.h"

#include <braid/checkpoint/checkpoint.h>
#include <braid/ops/ops.h>

#include "job/gpus.h"
#include "nn/exact_sums.h"
#include "optim/offload.h"
#include "report/timeline.h"
#include "run/tracing.h"
#include "tests/device/devices.h"
#include "tests/helpers/parity.h"
#include "tests/train/bits.h"

#include <c10/util/ScopeExit.h>

namespace braid::test {
namespace {

class DeviceTrainer : public Device {
 protected:
  static constexpr const char* kJob =
      "--model.layers 2 --model.tie_embeddings true --training.global_batch 8 --training.microbatch 2 "
      "--training.dtype bfloat16 --optimizer.lr 0.01 ";

  /// A GPU's own kernels add in no fixed order unless this is on.
  static auto deterministic_kernels() {
    ops::set_reproducible(true, at::kCUDA);
    return c10::make_scope_exit([] { ops::set_reproducible(false, at::kCUDA); });
  }

  static std::map<std::string, std::string> bits_of_run(const std::string& options) {
    const TestJob job(kJob + options);
    Bits bits;
    on_devices(job.config.ranks(), [&](const Group& world) {
      train::Trainer trainer(job, world);
      trainer.start();
      bits.take_steps(trainer, world, 4);
    });
    return bits.texts();
  }
};

TEST_F(DeviceTrainer, TheDefaultIsBfloat16OnAGpuAndFloat32OnTheCpu) {
  const JobFolder folder;
  const auto expect = [&](const char* options, const char* dtype) {
    return
        [=, &folder](const Group& world) { EXPECT_EQ(train::with_gpus(folder.load(options), world).dtype(), dtype); };
  };
  on_devices(2, expect("", "bfloat16"));
  on_devices(1, expect("--training.dtype float32", "float32"));
  on_ranks(1, expect("", "float32"));
}

TEST_F(DeviceTrainer, GradientsThatProductsAddInPlaceAreThoseOfOneProcess) {
  for (const char* layout :
       {"", "--parallel.dp_replicate 2", "--parallel.dp_shard 2 --training.recompute selective",
        "--parallel.dp_shard 2 --parallel.accumulation reduced", "--parallel.tp 2 --training.recompute full",
        "--parallel.pp 2 --parallel.schedule ZBVZeroBubble --training.recompute selective",
        "--parallel.pp 2 --parallel.schedule ZB-H1 --parallel.dp_shard 2",
        "--parallel.pp 2 --parallel.split_mode tracer"}) {
    expect_plain_steps(kJob + std::string(layout));
  }
}

TEST_F(DeviceTrainer, MuonAndZLossGiveTheSameBitsInEveryLayout) {
  const auto deterministic = deterministic_kernels();
  const std::string options = "--optimizer.name muon --training.z_loss 0.01 --training.reproducible true ";
  EXPECT_EQ(bits_of_run(options + "--parallel.dp_replicate 2 --parallel.dp_shard 2"), bits_of_run(options));
}

TEST_F(DeviceTrainer, TheRanksOfAFailedJobSaveItsLastStep) {
  const TestJob job(kJob + std::string("--parallel.dp_replicate 2 --optimizer.name muon"));
  const TempFolder folder;
  on_devices(2, [&](const Group& world) {
    train::Trainer trainer(job, world);
    trainer.start();
    Checkpoints checkpoints(folder / "run", world);
    FailureSaver saver(
        checkpoints, trainer.replicas(), 0, [&] { return trainer.state_at_failure(); }, [](const auto&) {});
    const auto fail_after_a_step = [&] {
      trainer.step(nullptr, &saver);
      throw Error("a rank is lost");
    };
    EXPECT_THROW(saver.run(fail_after_a_step), Error);
    const at::Tensor weight = trainer.parameters().back().local().cpu();
    trainer.step();
    EXPECT_EQ(checkpoints.resume(trainer.state()), 1);
    EXPECT_TRUE(trainer.parameters().back().local().cpu().equal(weight));
  });
}

TEST_F(DeviceTrainer, LatentAttentionHasTheGradientsOfOneProcess) {
  // The fused kernels take heads whose sizes 8 divides.
  constexpr const char* kLatent =
      "model = {architecture = 'deepseek_v3', dim = 20, heads = 4, ffn = 35, experts = 2, vocabulary = 97}";
  for (const char* options : {"--model.head_dim 24 --model.query_rank 8", "--model.head_dim 24 --data.path pairs.jsonl",
                              "--model.head_dim 7 --parallel.tp 2 --training.dtype float32"}) {
    expect_plain_steps(kJob + std::string(options), kLatent);
  }
}

TEST_F(DeviceTrainer, PackedRecordsHaveTheGradientsOfOneProcess) {
  for (const char* layout :
       {"--parallel.dp_shard 2 --training.recompute selective", "--parallel.tp 2",
        "--parallel.pp 2 --parallel.schedule ZB-H1", "--parallel.pp 2 --parallel.split_mode tracer"}) {
    expect_plain_steps(fmt::format("{} --data.path pairs.jsonl {}", kJob, layout));
  }
}

TEST_F(DeviceTrainer, ReproducibleModeGivesTheSameBitsInEveryLayout) {
  const auto deterministic = deterministic_kernels();
  const auto expect_alike = [](const std::string& fixed, const std::vector<std::string>& layouts) {
    const auto alone = bits_of_run("--training.reproducible true " + fixed);
    for (const std::string& layout : layouts)
      EXPECT_EQ(bits_of_run(fmt::format("--training.reproducible true {} {}", fixed, layout)), alone) << layout;
  };
  expect_alike("", {"--parallel.dp_replicate 3", "--parallel.dp_shard 2 --training.recompute selective",
                    "--parallel.pp 2 --parallel.schedule ZBVZeroBubble --optimizer.offload true"});
  expect_alike("--model.architecture granite",
               {"--parallel.pp 2 --parallel.schedule V-Half", "--parallel.pp 2 --parallel.split_mode tracer"});
  expect_alike("--data.path pairs.jsonl", {"--parallel.dp_shard 2", "--parallel.pp 2"});
  expect_alike("--parallel.tp 3 --training.dtype float32", {"--parallel.pp 2", "--parallel.dp_shard 2"});
  EXPECT_NE(bits_of_run("--parallel.dp_replicate 3"), bits_of_run(""));
}

TEST_F(DeviceTrainer, ExactSumsHaveTheCpusBitsAndATermBeyondTheirRangeIsNotFinite) {
  on_devices(1, [](const Group& world) {
    const at::Tensor scales = at::logspace(-16, 0, 300);
    at::Tensor own;
    at::Tensor of_cpu;
    for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat, at::kHalf}) {
      const at::Tensor term = (random({300, 7}, 0).t() * scales).to(dtype);
      detail::add_exactly(own, term.to(world.device()), 8, "weight");
      detail::add_exactly(of_cpu, term, 8, "weight");
    }
    EXPECT_TRUE(own.cpu().equal(of_cpu));
    detail::add_exactly(own, at::eye(7, 300).mul(-256).to(world.device()), 8, "weight");
    EXPECT_FALSE(own.cpu().isfinite().all().item<bool>());
  });
}

TEST_F(DeviceTrainer, AnOffloadedOptimiserGivesTheSameBitsAlsoWhenAResumedRunSwitches) {
  const auto deterministic = deterministic_kernels();
  const JobFolder folder;
  Bits switching;
  for (const char* offload : {"true", "false", "true", "true"}) {
    const train::Job job = folder.open(fmt::format("{} --parallel.dp_shard 2 --optimizer.offload {}", kJob, offload));
    on_devices(2, [&](const Group& world) {
      train::Trainer trainer(job, world);
      Checkpoints checkpoints(folder / "saved", world);
      if (!checkpoints.resume(trainer.state())) trainer.start();
      switching.take_steps(trainer, world, 1);
      trainer.check_state_is_finite();
      checkpoints.save(trainer.state(), trainer.steps());
    });
  }
  EXPECT_EQ(switching.texts(), bits_of_run("--parallel.dp_shard 2"));
}

TEST_F(DeviceTrainer, AnOffloadedOptimiserKeepsItsStateOnTheHost) {
  on_devices(1, [](const Group& world) {
    torch::nn::Linear net(4, 3);
    net->to(world.device());
    net->forward(at::ones({2, 4}, world.device())).sum().backward();
    AdamW optimizer(parameters(*net), {.offload = true});
    for (const bool offload : {true, false, true}) {
      optimizer.options().offload = offload;
      optimizer.step();
      for (const AdamW::Slot& slot : optimizer.slots()) {
        ASSERT_EQ(slot.state.size(), 2);
        for (const auto& [name, moment] : slot.state) EXPECT_EQ(moment.is_cpu(), offload) << name;
      }
    }
  });
}

TEST_F(DeviceTrainer, AnOffloadedUpdateDoesNotDependOnItsPieces) {
  on_devices(1, [](const Group& world) {
    const auto updates_on = [](at::Device device) {
      std::vector<ops::AdamWUpdate> updates;
      for (const int64_t rows : {1, 40, 2, 3, 9}) {
        const auto values = [&](uint64_t seed) {
          return rows == 9 ? random({5, rows}, seed).t() : random({rows, 5}, seed);
        };
        updates.push_back(
            {values(0).to(device), values(1).to(device), values(2), values(3).abs(), {.lr = 0.1, .step = 2}});
      }
      return updates;
    };
    const auto expected = updates_on(at::kCPU);
    ops::adamw(expected);
    for (const int64_t piece : {7, 32, 1000}) {
      const auto actual = updates_on(world.device());
      detail::adamw_on_host(actual, piece);
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(actual[i].param.cpu().equal(expected[i].param)) << piece << " " << i;
        EXPECT_TRUE(actual[i].exp_avg_sq.equal(expected[i].exp_avg_sq)) << piece << " " << i;
      }
    }
  });
}

TEST_F(DeviceTrainer, ATraceShowsWhenTheGpuRanEachAction) {
  const TestJob job(kJob);
  on_devices(1, [&](const Group& world) {
    train::Trainer trainer(job, world);
    trainer.start();
    train::StepTracer tracer(world);
    trainer.step();
    const report::Trace trace = report::Trace::from_json(tracer.collect(job, 1).to_json(), "the trace");
    const report::Trace::Rank& rank = trace.ranks.at(0);
    ASSERT_EQ(rank.streams.size(), 1);
    for (const char* name : {"0F0", "0B3", "update"}) {
      const auto on_host = std::ranges::find(rank.spans, name, &report::Trace::Span::name);
      const auto on_gpu = std::ranges::find(rank.streams[0], name, &report::Trace::Span::name);
      ASSERT_NE(on_host, rank.spans.end()) << name;
      ASSERT_NE(on_gpu, rank.streams[0].end()) << name;
      EXPECT_GE(on_gpu->start, on_host->start - 1) << name;
      EXPECT_GT(on_gpu->end, on_gpu->start) << name;
    }
    EXPECT_THAT(report::timeline_section(trace), ::testing::HasSubstr("as measured on the GPUs"));
  });
}

}  // namespace
}  // namespace braid::test
