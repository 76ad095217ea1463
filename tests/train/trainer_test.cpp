#include <braid/comm/counter.h>
#include <braid/ops/ops.h>
#include <braid/schedule/generators.h>
#include <braid/train/trainer.h>

#include "tests/support/parity.h"
#include "tests/support/ranks.h"
#include "tests/train/job_folder.h"

#include <gmock/gmock.h>

#include <random>

namespace braid::train {
namespace {

/// The job's model in one process, with plain operators and the whole batch at once.
struct PlainRun {
  explicit PlainRun(const Job& job) : layers(job.model.layers()) {
    const ops::PlainScope plain;
    const int64_t length = job.config.training.seq_len;
    initialize(parameters(layers), job.config.job.seed);
    const at::Tensor rows = at::empty({job.config.training.global_batch, length + 1}, at::kLong);
    job.samples.read(0, {rows.data_ptr<int64_t>(), static_cast<size_t>(rows.numel())});
    const at::Tensor logits = forward(layers, {rows.narrow(1, 0, length)})[0];
    loss = at::cross_entropy_loss(logits.flatten(0, 1), rows.narrow(1, 1, length).flatten());
    loss.backward();
  }

  Layers layers;
  at::Tensor loss;
};

void expect_plain_gradients(const std::string& options, Backend backend = Backend::Shm, double tolerance = 1e-5) {
  SCOPED_TRACE(options);
  const Job job(test::JobFolder().load(options));
  const PlainRun plain(job);
  const Parameters expected = parameters(plain.layers);
  test::on_ranks(
      static_cast<int>(job.config.ranks()),
      [&](const Group& world) {
        SCOPED_TRACE(options);
        Trainer trainer(job, world);
        test::expect_values(trainer.parameters(), expected, 0);
        EXPECT_NEAR(trainer.accumulate_gradients(), plain.loss.item<double>(), tolerance);
        test::expect_gradients(trainer.parameters(), expected, tolerance);

        std::string names;
        for (const Parameter& parameter : trainer.parameters()) names += "<" + parameter.name() + ">";
        const std::string held = fmt::to_string(fmt::join(world.all_gather_text(names), ""));
        for (const Parameter& parameter : expected)
          EXPECT_THAT(held, ::testing::HasSubstr("<" + parameter.name() + ">"));
      },
      backend);
}

TEST(Trainer, StagesAndShardsGiveThePlainGradientsOnBothBackends) {
  for (const Backend backend : {Backend::Shm, Backend::Gloo}) {
    for (int stages = 1; stages <= 4; ++stages) {
      for (int shards = 1; shards <= 3; ++shards) {
        expect_plain_gradients(
            fmt::format("--parallel.pp {} --parallel.dp_shard {} --training.microbatch 2", stages, shards), backend);
      }
    }
  }
}

TEST(Trainer, EveryScheduleGivesThePlainGradientsWithBothFrontEnds) {
  for (const std::string& schedule : schedule::names()) {
    for (const char* mode : {"manual", "tracer"}) {
      for (int ranks = 2; ranks <= 4; ++ranks) {
        expect_plain_gradients(
            fmt::format("--parallel.pp {} --parallel.schedule {} --parallel.split_mode {} "
                        "--training.microbatch 3",
                        ranks, schedule, mode));
      }
    }
  }
}

TEST(Trainer, RanksWithoutSamplesAddNothing) {
  expect_plain_gradients("--training.global_batch 1 --parallel.dp_shard 3 --parallel.pp 2");
  expect_plain_gradients(
      "--training.global_batch 5 --training.microbatch 1 --parallel.dp_replicate 2 "
      "--parallel.dp_shard 2 --parallel.accumulation reduced");
}

TEST(Trainer, RandomMixturesOfTheKeysGiveThePlainGradients) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 40; ++trial) {
    std::string options;
    const auto draw = [&](std::string_view key, const std::vector<std::string>& values) {
      options += fmt::format(" --{} {}", key, values[random() % values.size()]);
    };
    draw("parallel.pp", {"1", "2", "3"});
    draw("parallel.dp_replicate", {"1", "2"});
    draw("parallel.dp_shard", {"1", "2"});
    draw("parallel.schedule", schedule::names());
    draw("parallel.split_mode", {"manual", "tracer"});
    draw("parallel.accumulation", {"unsharded", "sharded", "reduced"});
    draw("parallel.reshard_after_forward", {"auto", "true", "false"});
    draw("training.recompute", {"none", "selective", "full"});
    draw("training.global_batch", {"3", "8", "11"});
    draw("training.microbatch", {"1", "2", "5"});
    draw("model.tie_embeddings", {"false", "true"});
    expect_plain_gradients(options);
  }
}

TEST(Trainer, Bfloat16StaysNearThePlainGradients) {
  for (const char* layout : {"", "--parallel.dp_replicate 2", "--parallel.pp 2 --parallel.dp_shard 2",
                             "--parallel.pp 2 --parallel.split_mode tracer --training.recompute full"}) {
    expect_plain_gradients(fmt::format("--training.dtype bfloat16 {}", layout), Backend::Shm, 3e-2);
  }
}

TEST(Trainer, AccumulationAndReshardingDecideTheCollectivesOfAStep) {
  constexpr int kUnits = 9;
  constexpr int kMicrobatches = 3;
  const auto expect_counts = [](const std::string& options, int gathers, int scatters, int all_reduces) {
    const Job job(
        test::JobFolder().load("--parallel.dp_replicate 2 --parallel.dp_shard 2 --training.microbatch 1 " + options));
    test::on_ranks(4, [&](const Group& world) {
      Trainer trainer(job, world);
      trainer.step();
      const CommCounter counter;
      trainer.step();
      EXPECT_EQ(counter.count("dp_shard", Operation::AllGather), gathers * kUnits) << options;
      EXPECT_EQ(counter.count("dp_shard", Operation::ReduceScatter), scatters * kUnits) << options;
      EXPECT_EQ(counter.count("dp_replicate", Operation::AllReduce), all_reduces * kUnits) << options;
    });
  };
  expect_counts("", 1, 1, 1);
  expect_counts("--parallel.accumulation sharded", 1, kMicrobatches, 1);
  expect_counts("--parallel.accumulation reduced --parallel.reshard_after_forward true", 2 * kMicrobatches,
                kMicrobatches, kMicrobatches);
}

TEST(Trainer, TheLearningRateRisesAndThenFalls) {
  const auto rates = [](const std::string& options) {
    const Config config =
        test::JobFolder().load("--optimizer.lr 2 --optimizer.warmup_steps 2 --training.steps 6 " + options);
    std::vector<double> all;
    for (int step = 1; step <= 6; ++step) all.push_back(learning_rate(config, step));
    return all;
  };
  const auto are = [](const std::vector<double>& values) {
    return ::testing::Pointwise(::testing::DoubleNear(1e-4), values);
  };
  EXPECT_THAT(rates(""), are({1, 2, 2, 2, 2, 2}));
  EXPECT_THAT(rates("--optimizer.decay linear"), are({1, 2, 2, 1.5, 1, 0.5}));
  EXPECT_THAT(rates("--optimizer.decay linear --optimizer.min_lr_factor 0.5"), are({1, 2, 2, 1.75, 1.5, 1.25}));
  EXPECT_THAT(rates("--optimizer.decay cosine"), are({1, 2, 2, 1.7071, 1, 0.2929}));
  EXPECT_THAT(rates("--optimizer.decay sqrt"), are({1, 2, 2, 1, 0.5858, 0.2679}));
}

}  // namespace
}  // namespace braid::train
