#include <braid/comm/counter.h>
#include <braid/ops/ops.h>
#include <braid/optim/clip.h>
#include <braid/schedule/generators.h>

#include "checkpoint/manifest.h"
#include "config/lr_schedule.h"
#include "job/batches.h"
#include "run/verify.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/train/bits.h"
#include "tests/train/job_folder.h"

#include <gmock/gmock.h>

#include <random>

namespace braid::train {
namespace {

/// The job's model in one process, with plain operators and the whole batch at once.
struct PlainRun {
  explicit PlainRun(const Job& job) : layers(job.model.layers()) {
    const ops::PlainScope plain;
    initialize(parameters(layers), job.config.job.seed);
    Batch batch = read_batch(job, job.corpus.training, {0, job.config.training.global_batch});
    const at::Tensor logits = forward(layers, batch.inputs, batch.named)[0];
    loss = at::cross_entropy_loss(logits.flatten(0, 1), batch.named.at(kTargets).flatten());
    loss.backward();
  }

  Layers layers;
  at::Tensor loss;
};

using test::JobFolder;
using Texts = std::vector<std::string>;

void expect_plain_gradients(const std::string& options, const char* model = JobFolder::kLlama,
                            Backend backend = Backend::Shm, double tolerance = 1e-5) {
  SCOPED_TRACE(model + options);
  const test::TestJob job(options, model);
  const PlainRun plain(job);
  const Parameters expected = parameters(plain.layers);
  test::on_ranks(
      static_cast<int>(job.config.ranks()),
      [&](const Group& world) {
        SCOPED_TRACE(options);
        Trainer trainer(job, world);
        trainer.start();
        test::expect_values(trainer.parameters(), expected, world, 0);
        const Metrics metrics =
            trainer.step([&] { test::expect_gradients(trainer.parameters(), expected, world, tolerance); });
        EXPECT_NEAR(metrics.loss, plain.loss.item<double>(), tolerance);
        EXPECT_NEAR(metrics.grad_norm, gradient_norm(expected, Group()), tolerance * metrics.grad_norm);
      },
      backend);
}

TEST(Trainer, StagesAndShardsGiveThePlainGradientsOnBothBackends) {
  for (const Backend backend : {Backend::Shm, Backend::Gloo}) {
    for (int stages = 1; stages <= 4; ++stages) {
      for (int shards = 1; shards <= 3; ++shards) {
        expect_plain_gradients(
            fmt::format("--parallel.pp {} --parallel.dp_shard {} --training.microbatch 2", stages, shards),
            JobFolder::kLlama, backend);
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

TEST(Trainer, TensorParallelismGivesThePlainGradientsOfBothModels) {
  for (const char* model : {JobFolder::kLlama, JobFolder::kGpt2}) {
    for (int ranks = 2; ranks <= 4; ++ranks) {
      expect_plain_gradients(fmt::format("--parallel.tp {}", ranks), model);
      expect_plain_gradients(fmt::format("--parallel.tp {} --parallel.sequence_parallel false", ranks), model,
                             Backend::Gloo);
    }
    expect_plain_gradients("--parallel.tp 2 --parallel.pp 2 --parallel.schedule ZB-H1 --training.recompute full",
                           model);
    expect_plain_gradients("--parallel.tp 2 --parallel.pp 2 --parallel.dp_shard 2 --model.tie_embeddings true", model);
  }
  expect_plain_gradients(
      "--parallel.tp 2 --parallel.pp 2 --parallel.dp_shard 2 --parallel.dp_replicate 2 --parallel.schedule DualPipeV",
      JobFolder::kGpt2);
}

TEST(Trainer, TracedLayersAreTensorParallel) {
  for (const char* model : {JobFolder::kLlama, JobFolder::kGpt2}) {
    for (const char* layout :
         {"--parallel.tp 2 --parallel.pp 2 --parallel.schedule ZB-H1 --training.recompute selective",
          "--parallel.tp 3 --parallel.pp 2 --parallel.sequence_parallel false --model.tie_embeddings true",
          "--parallel.tp 2 --parallel.dp_shard 2 --data.path pairs.jsonl",
          // The third rank has no token of the sequence, and so counts no bytes at a cut.
          "--parallel.tp 3 --parallel.pp 2 --training.seq_len 2"}) {
      expect_plain_gradients(fmt::format("--parallel.split_mode tracer {}", layout), model);
    }
  }
}

TEST(Trainer, PackedRecordsGiveThePlainGradientsInEveryKindOfLayout) {
  for (const char* model : {JobFolder::kLlama, JobFolder::kGpt2}) {
    for (const char* layout :
         {"--parallel.dp_replicate 2 --training.recompute selective",
          "--parallel.dp_shard 3 --training.reproducible true",
          "--parallel.pp 2 --parallel.split_mode tracer --training.microbatch 3",
          "--parallel.pp 2 --parallel.tp 2 --parallel.schedule ZBVZeroBubble --training.recompute full"}) {
      expect_plain_gradients(fmt::format("--data.path pairs.jsonl {}", layout), model);
    }
  }
}

TEST(Trainer, HeadsNeedNotDivideAmongTheRanks) {
  expect_plain_gradients("--model.heads 8 --model.kv_heads 2 --parallel.tp 4 --parallel.dp_shard 2");
  expect_plain_gradients("--model.heads 9 --model.kv_heads 3 --parallel.tp 2");
  expect_plain_gradients("--model.heads 2 --model.kv_heads 1 --parallel.tp 3");
  expect_plain_gradients("--model.heads 2 --parallel.tp 3", JobFolder::kGpt2);
}

TEST(Trainer, ABlockHasTwoSumsInForwardAndTwoInBackward) {
  using Counts = std::array<int64_t, 3>;
  const auto of_one_block = [](const std::string& options) {
    Counts counts{};
    for (const int layers : {1, 2}) {
      const test::TestJob job(fmt::format("--parallel.tp 2 --model.layers {} {}", layers, options));
      test::on_ranks(2, [&](const Group& world) {
        Trainer trainer(job, world);
        trainer.start();
        const CommCounter counter;
        trainer.step();
        size_t i = 0;
        for (const Operation operation : {Operation::AllReduce, Operation::ReduceScatter, Operation::AllGather}) {
          if (world.rank() == 0) counts[i++] += (layers == 2 ? 1 : -1) * counter.count("tp", operation);
        }
      });
    }
    return counts;
  };
  EXPECT_EQ(of_one_block("--parallel.sequence_parallel false"), (Counts{4, 0, 0}));
  EXPECT_EQ(of_one_block("--parallel.sequence_parallel true"), (Counts{0, 4, 4}));
}

/// The losses and norms of 20 steps, and then a hash of each parameter.
std::map<std::string, std::string> bits_of_run(const std::string& options, const char* model, Backend backend) {
  const test::TestJob job("--training.microbatch 2 --optimizer.lr 0.01 " + options, model);
  test::Bits bits;
  const auto run = [&](const Group& world) {
    Trainer trainer(job, world);
    trainer.start();
    bits.take_steps(trainer, world, 20);
  };
  test::on_ranks(static_cast<int>(job.config.ranks()), run, backend);
  return bits.texts();
}

TEST(Trainer, RanksReduceInOneOrderAlthoughOnlySomeOfTheirGroupsSpanHosts) {
  const test::TestJob job(
      "--parallel.pp 2 --parallel.dp_replicate 2 --parallel.cp 2 --parallel.ep 2 --parallel.tp 2 --parallel.schedule "
      "GPipe "
      "--training.microbatch 2",
      JobFolder::kRouted);
  test::on_cluster({.hosts = {0, 0, 0, 0, 0, 0, 6, 6, 6, 6, 6, 11, 11, 11, 11, 11}}, [&](const Group& world) {
    Trainer trainer(job, world);
    trainer.start();
    EXPECT_TRUE(trainer.step().is_finite());
  });
}

TEST(Trainer, ReproducibleModeGivesTheSameBitsInEveryLayout) {
  const auto expect_alike = [](const std::string& fixed, const char* model, const Texts& layouts) {
    const std::string job = "--training.reproducible true " + fixed;
    const auto alone = bits_of_run(job, model, Backend::Shm);
    for (size_t i = 0; i < layouts.size(); ++i) {
      EXPECT_EQ(bits_of_run(job + " " + layouts[i], model, i % 4 == 1 ? Backend::Gloo : Backend::Shm), alone)
          << layouts[i];
    }
  };
  expect_alike("", JobFolder::kGpt2,
               {"--parallel.schedule ZBVZeroBubble", "--parallel.dp_replicate 3", "--parallel.dp_shard 4",
                "--parallel.pp 3 --parallel.schedule GPipe",
                "--parallel.pp 2 --parallel.schedule DualPipeV --parallel.dp_shard 2",
                "--parallel.dp_replicate 2 --parallel.dp_shard 2 --parallel.accumulation reduced",
                "--parallel.pp 2 --parallel.schedule InterleavedZeroBubble --training.recompute full",
                "--parallel.pp 2 --parallel.split_mode tracer --parallel.dp_shard 2 --parallel.accumulation sharded"});
  expect_alike("--parallel.tp 3 --model.layers 2", JobFolder::kLlama,
               {"--parallel.pp 2 --parallel.schedule V-Half", "--parallel.dp_shard 2"});
  expect_alike("--training.dtype bfloat16 --model.layers 2", JobFolder::kLlama,
               {"--parallel.pp 2 --parallel.dp_shard 2"});
  EXPECT_NE(bits_of_run("--parallel.dp_shard 4", JobFolder::kGpt2, Backend::Shm),
            bits_of_run("", JobFolder::kGpt2, Backend::Shm));
}

TEST(Verifier, AgreesWithARightLayoutAndNamesAPlantedGradient) {
  const test::TestJob job("--parallel.pp 2 --parallel.tp 2", JobFolder::kGpt2);
  test::on_ranks(4, [&](const Group& world) {
    Verifier verifier(job, world);
    for (int step = 0; step < 2; ++step) EXPECT_TRUE(verifier.step().agrees(1e-5));
    for (const Parameter& parameter : verifier.parameters()) {
      if (parameter.name() != "h.4.mlp.c_fc.weight" || world.rank() != 3) continue;
      parameter.tensor().register_hook([](const at::Tensor& gradient) { return gradient * 1.001; });
    }
    const StepComparison found = verifier.step();
    EXPECT_FALSE(found.agrees(1e-4));
    EXPECT_EQ(found.errors[0].name, "h.4.mlp.c_fc.weight");
    EXPECT_LT(found.errors[1].relative, 1e-5);
  });
}

TEST(Trainer, RanksWithoutSamplesAddNothing) {
  expect_plain_gradients("--training.global_batch 1 --parallel.dp_shard 3 --parallel.pp 2");
  expect_plain_gradients(
      "--training.global_batch 5 --training.microbatch 1 --parallel.dp_replicate 2 "
      "--parallel.dp_shard 2 --parallel.accumulation reduced");
}

TEST(Trainer, RandomMixturesOfTheKeysGiveThePlainGradients) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 70; ++trial) {
    std::string options;
    const auto draw = [&](std::string_view key, const Texts& values) {
      options += fmt::format(" --{} {}", key, values[random() % values.size()]);
    };
    draw("parallel.pp", {"1", "2", "3"});
    draw("parallel.dp_replicate", {"1", "2"});
    draw("parallel.dp_shard", {"1", "2"});
    draw("parallel.schedule", schedule::names());
    draw("parallel.tp", trial % 2 == 0 ? Texts{"2", "3"} : Texts{"1"});
    draw("parallel.split_mode", {"manual", "tracer"});
    draw("parallel.sequence_parallel", {"false", "true"});
    draw("training.reproducible", {"false", "false", "true"});
    draw("training.seq_len", {"2", "7", "9"});
    draw("model.ffn", {"2", "35"});
    draw("parallel.accumulation", {"unsharded", "sharded", "reduced"});
    draw("parallel.reshard_after_forward", {"auto", "true", "false"});
    draw("training.recompute", {"none", "selective", "full"});
    draw("training.global_batch", {"3", "8", "11"});
    draw("training.microbatch", {"1", "2", "5"});
    draw("model.tie_embeddings", {"false", "true"});
    expect_plain_gradients(options, random() % 2 == 0 ? JobFolder::kLlama : JobFolder::kGpt2);
  }
}

TEST(Trainer, Bfloat16StaysNearThePlainGradients) {
  for (const char* layout :
       {"", "--parallel.dp_replicate 2", "--parallel.pp 2 --parallel.dp_shard 2",
        "--parallel.pp 2 --parallel.split_mode tracer --training.recompute full",
        "--parallel.tp 3 --parallel.pp 2 --parallel.schedule ZBVZeroBubble --training.recompute selective"}) {
    expect_plain_gradients(fmt::format("--training.dtype bfloat16 {}", layout), JobFolder::kLlama, Backend::Shm, 3e-2);
  }
}

TEST(Trainer, AccumulationAndReshardingDecideTheCollectivesOfAStep) {
  constexpr int kUnits = 9;
  constexpr int kMicrobatches = 3;
  const auto expect_counts = [](const std::string& options, int gathers, int scatters, int all_reduces) {
    const test::TestJob job("--parallel.dp_replicate 2 --parallel.dp_shard 2 --training.microbatch 1 " + options);
    test::on_ranks(4, [&](const Group& world) {
      Trainer trainer(job, world);
      trainer.start();
      trainer.step();
      const CommCounter counter;
      trainer.step();
      EXPECT_EQ(counter.count("dp_shard", Operation::AllGather), gathers * kUnits) << options;
      EXPECT_EQ(counter.count("dp_shard", Operation::ReduceScatter), scatters * kUnits) << options;
      EXPECT_EQ(counter.count("dp_replicate", Operation::AllReduce), all_reduces * kUnits) << options;
    });
  };
  expect_counts("", 2 * kMicrobatches, kMicrobatches, 1);
  expect_counts("--parallel.accumulation unsharded --parallel.reshard_after_forward false", 1, 1, 1);
  expect_counts("--parallel.accumulation reduced", 2 * kMicrobatches, kMicrobatches, kMicrobatches);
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
