// The trainer with LoRA. tests/python/test_lora.py compares it with PEFT.

#include <braid/schedule/generators.h>

#include "hub/adapters.h"
#include "run/utilisation.h"
#include "run/verify.h"
#include "tests/helpers/ranks.h"
#include "tests/train/bits.h"
#include "tests/train/job_folder.h"

#include <gmock/gmock.h>

namespace braid::train {
namespace {

/// The second step is the first in which the As have gradients.
void expect_plain_adapters(const std::string& options, const char* model = test::JobFolder::kLlama,
                           double tolerance = 2e-5) {
  const test::TestJob job("--lora.rank 3 --optimizer.lr 0.02 --training.microbatch 3 " + options, model);
  test::on_ranks(static_cast<int>(job.config.ranks()), [&](const Group& world) {
    Verifier verifier(job, world);
    for (int step = 0; step < 2; ++step) {
      const StepComparison found = verifier.step();
      EXPECT_TRUE(found.agrees(tolerance))
          << options << ": " << found.errors[0].name << " " << found.errors[0].relative;
      EXPECT_GT(found.norm, 0);
    }
  });
}

TEST(TrainerWithLora, EveryScheduleGivesThePlainGradientsWithBothFrontEnds) {
  for (const std::string& schedule : schedule::names()) {
    const std::string pipeline = "--parallel.pp 2 --parallel.schedule " + schedule;
    expect_plain_adapters(pipeline + " --lora.dropout 0.2 --parallel.split_mode tracer");
    // The first and the last stage have nothing to train.
    expect_plain_adapters(pipeline + " --parallel.pp 3 --parallel.dp_shard 2 --lora.targets layers.3.mlp.up_proj");
  }
}

TEST(TrainerWithLora, EveryAxisGivesThePlainGradients) {
  for (const char* model : {test::JobFolder::kLlama, test::JobFolder::kGpt2}) {
    for (const std::string layout :
         {"--parallel.dp_replicate 2 --parallel.pp 2 --parallel.schedule ZB-H1 --training.recompute full",
          "--parallel.dp_replicate 2 --parallel.dp_shard 2 --training.recompute selective",
          "--parallel.dp_shard 4 --parallel.accumulation reduced", "--parallel.tp 3 --parallel.sequence_parallel false",
          "--parallel.tp 4 --training.recompute selective",
          "--parallel.tp 2 --parallel.pp 2 --parallel.dp_shard 2 --model.tie_embeddings true"}) {
      expect_plain_adapters(layout + " --lora.dropout 0.2", model);
    }
    for (const std::string layout :
         {"--model.tie_embeddings true", "--parallel.dp_replicate 2", "--parallel.pp 2 --parallel.split_mode tracer",
          "--parallel.tp 2 --parallel.pp 2 --parallel.dp_shard 2 --model.tie_embeddings true"}) {
      expect_plain_adapters(layout + " --training.dtype bfloat16", model, 0.1);
    }
  }
  expect_plain_adapters("--parallel.pp 2 --parallel.dp_replicate 2 --parallel.tp 2 --lora.targets lm_head");
  expect_plain_adapters("--parallel.pp 2 --parallel.split_points layers.2.mlp --lora.dropout 0.2");
}

TEST(TrainerWithLora, ReproducibleModeGivesTheSameBitsInEveryLayout) {
  const auto bits_of = [](const std::string& options) {
    const test::TestJob job(
        "--lora.rank 3 --lora.dropout 0.1 --training.reproducible true --training.microbatch 2 " + options,
        test::JobFolder::kGpt2);
    test::Bits bits;
    test::on_ranks(static_cast<int>(job.config.ranks()), [&](const Group& world) {
      Trainer trainer(job, world);
      trainer.start();
      bits.take_steps(trainer, world, 4);
    });
    return bits.texts();
  };
  for (const std::string fixed : {"--training.dtype bfloat16", "--lora.targets h.4.attn.c_attn"}) {
    const auto alone = bits_of(fixed);
    for (const char* layout : {" --parallel.dp_replicate 3", " --parallel.pp 2 --parallel.dp_shard 2",
                               " --parallel.pp 2 --parallel.schedule ZBVZeroBubble --training.recompute full"}) {
      EXPECT_EQ(bits_of(fixed + layout), alone) << fixed << layout;
    }
  }
}

TEST(TrainerWithLora, CountsAreThoseOfTheAdaptersThatAreBuilt) {
  for (const char* model : {test::JobFolder::kLlama, test::JobFolder::kGpt2}) {
    const test::TestJob job("--lora.rank 3", model);
    double adapters = 0;
    double matrices = 0;
    for (const Parameter& parameter : parameters(with_adapters(job.model.layers(), job.model, job.config))) {
      const auto size = static_cast<double>(parameter.local().numel());
      const bool is_embedding = parameter.name().starts_with("embed_tokens") || parameter.name().starts_with("wpe");
      if (parameter.shape().size() == 2 && !is_embedding)
        (parameter.local().requires_grad() ? adapters : matrices) += size;
    }
    EXPECT_EQ(trained_parameter_count(job.model, job.config), adapters);
    EXPECT_NEAR(flops_per_token(job), flops_per_token(test::TestJob("", model)) - (2 * matrices) + (6 * adapters),
                1e-6);
  }
}

}  // namespace
}  // namespace braid::train
