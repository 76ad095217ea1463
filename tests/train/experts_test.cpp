#include <braid/checkpoint/checkpoint.h>
#include <braid/models/router.h>
#include <braid/ops/ops.h>

#include "hub/weights.h"
#include "job/batches.h"
#include "run/verify.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/ranks.h"
#include "tests/train/bits.h"
#include "tests/train/job_folder.h"

namespace braid::train {
namespace {

using test::JobFolder;
using test::TestJob;

constexpr const char* kMixtral =
    "model = {architecture = 'mixtral', dim = 20, layers = 2, heads = 2, ffn = 9, experts = 5, vocabulary = 97, "
    "balance_loss = 0.1}";

void on_its_ranks(const Job& job, const std::function<void(Group)>& body) {
  test::on_ranks(static_cast<int>(job.config.ranks()), body);
}

void expect_agreement(const std::string& options, const char* model = JobFolder::kRouted) {
  const TestJob job(options, model);
  on_its_ranks(job, [&](const Group& world) {
    Verifier verifier(job, world);
    for (int step = 0; step < 2; ++step) {
      const StepComparison found = verifier.step();
      EXPECT_TRUE(found.agrees(job.config.dtype() == "float32" ? 2e-5 : 0.1))
          << options << ": " << found.errors[0].name << " " << found.errors[0].relative << ", "
          << found.routing_errors[0].name << " " << found.routing_errors[0].relative;
    }
  });
}

TEST(Experts, EveryKindOfLayoutHasTheGradientsLoadsAndBiasesOfOneProcess) {
  const std::string pairs = "--data.path pairs.jsonl ";
  expect_agreement(pairs + "--parallel.dp_replicate 3 --training.global_batch 2");
  expect_agreement(pairs +
                   "--parallel.pp 2 --parallel.split_points layers.1.mlp --parallel.schedule ZB-H1 "
                   "--parallel.tp 2 --training.recompute selective");
  expect_agreement(pairs + "--parallel.cp 2 --parallel.dp_shard 2 --parallel.ep 2 --training.recompute full");
  expect_agreement(pairs + "--parallel.pp 2 --parallel.split_mode tracer --training.recompute full");
  expect_agreement(pairs + "--parallel.cp 2 --parallel.tp 2 --parallel.pp 2 --parallel.split_mode tracer", kMixtral);
  expect_agreement("--parallel.cp 3 --training.seq_len 4 --training.microbatch 4", kMixtral);
  expect_agreement("--parallel.dp_shard 2 --lora.rank 2 --optimizer.lr 0.01");
}

TEST(Experts, TheLossIsTheCrossEntropyAndPaddingCountsForNothing) {
  const auto first_step = [](const std::string& options) {
    const TestJob job(
        "--data.path pairs.jsonl --training.global_batch 3 --training.microbatch 1 --training.seq_len 300 " + options,
        kMixtral);
    Metrics first;
    on_its_ranks(job, [&](const Group& world) {
      Trainer trainer(job, world);
      trainer.start();
      const Metrics metrics = trainer.step();
      if (world.rank() == 0) first = metrics;
    });
    return first;
  };
  const Metrics plain = first_step("--model.balance_loss 0");
  const Metrics balanced = first_step("--model.balance_loss 100");
  EXPECT_EQ(balanced.loss, plain.loss);
  EXPECT_GT(balanced.grad_norm, 2 * plain.grad_norm);
  EXPECT_EQ(balanced.balance_loss(), plain.balance_loss());
  ASSERT_LT(plain.tokens, 3 * 300);
  // One of the four ranks has only a stand-in.
  for (const Metrics& metrics : {plain, first_step("--parallel.dp_shard 4")}) {
    EXPECT_NEAR(metrics.balance_loss(), plain.balance_loss(), 1e-6);
    for (const BlockLoad& load : metrics.routed_blocks)
      EXPECT_EQ(std::reduce(load.counts.begin(), load.counts.end()), 2 * plain.tokens);
  }
}

TEST(Experts, AReproducibleRunThatValidatesAndResumesInOtherLayoutsHasTheBitsOfOneProcess) {
  const auto run = [](const std::vector<std::string>& layouts, int steps) {
    const JobFolder folder(JobFolder::kRouted);
    test::Bits bits;
    std::map<std::string, std::vector<float>> found;
    std::mutex mutex;
    for (const std::string& layout : layouts) {
      const Job job = folder.open(
          "--training.reproducible true --training.microbatch 2 --training.dtype bfloat16 "
          "--validation.fraction 0.05 --model.bias_update_rate 0.02 " +
          layout);
      on_its_ranks(job, [&](const Group& world) {
        Trainer trainer(job, world);
        Checkpoints checkpoints(folder / "saved", world);
        if (!checkpoints.resume(trainer.state())) trainer.start();
        Interruptions interruptions(world);
        if (!layout.empty()) trainer.validate(interruptions);
        bits.take_steps(trainer, world, steps);
        checkpoints.save(trainer.state(), trainer.steps());
        const std::scoped_lock lock(mutex);
        for (const auto& [name, bias] : trainer.biases())
          found[name].assign(bias.const_data_ptr<float>(), bias.const_data_ptr<float>() + bias.numel());
      });
    }
    return std::pair(bits.texts(), found);
  };
  const auto alone = run({""}, 3);
  EXPECT_THAT(alone.second.at("layers.2.mlp.gate.e_score_correction_bias"), ::testing::Contains(::testing::Ne(0)));
  EXPECT_EQ(run({"--parallel.dp_replicate 2 --training.recompute selective",
                 "--parallel.pp 2 --parallel.split_mode tracer", "--parallel.dp_shard 2 --parallel.pp 2"},
                1),
            alone);
}

TEST(Experts, LoraLeavesTheBiasesAsTheyAre) {
  const TestJob job("--lora.rank 2", JobFolder::kRouted);
  Trainer trainer(job, Group());
  trainer.step();
  EXPECT_EQ(trainer.biases().size(), 2);
  for (const auto& [name, bias] : trainer.biases()) EXPECT_FALSE(bias.any().item<bool>()) << name;
  EXPECT_THAT([] { TestJob("--lora.rank 2 --model.bias_update_rate 0.1", JobFolder::kRouted); },
              test::throws("model.bias_update_rate", "LoRA"));
}

/// The error that `verify` finds in the choices of a router whose weight is off by `error` times its size.
double share_of_strays(double error, bool& some_differ) {
  const TestJob job("--training.seq_len 90", JobFolder::kRouted);
  const auto make = [&] {
    const Layers layers = job.model.layers();
    give_first_weights(job.model, 0, parameters(layers), {});
    return layers;
  };
  const Layers plain = make();
  const Layers disturbed = make();
  const at::Tensor weight = disturbed[2].module().named_parameters()["mlp.gate.weight"].detach();
  weight.add_(weight.flip(1), error);
  const Range samples = job.batch_at(0);
  const auto loads_of = [&](const Layers& layers) {
    Batch batch = read_batch(job, job.corpus.training, samples);
    const RoutingLog log;
    forward(layers, batch.inputs, batch.named);
    return collect_loads(job.model, log, Group());
  };
  const at::Tensor own_loads = loads_of(plain);

  RoutingCheck check(job, Group(), plain, /*tolerance=*/1e-2);
  check.watch_job(samples);
  const at::Tensor loads = loads_of(disturbed);
  some_differ = !loads.round().equal(own_loads.round());
  check.watch_reference();
  EXPECT_TRUE(loads_of(plain).round().equal(loads.round()));
  const Metrics metrics{.tokens = samples.length * 90, .routed_blocks = block_loads(job.model, loads)};
  const std::vector<GradientError> errors = check.finish(metrics, braid::router_biases(disturbed));
  return std::ranges::find(errors, "layers.1.mlp.gate: choices", &GradientError::name)->relative;
}

TEST(Experts, VerifyFollowsAJobThroughNearTiesAndNoticesOtherChoices) {
  bool some_differ = false;
  EXPECT_EQ(share_of_strays(0.05, some_differ), 0);
  EXPECT_TRUE(some_differ);
  EXPECT_GT(share_of_strays(1, some_differ), 0.1);
}

}  // namespace
}  // namespace braid::train
