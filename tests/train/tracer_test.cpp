// `parallel.split_mode = "tracer"` with routed models, and with context and expert parallelism.

#include "run/verify.h"
#include "tests/helpers/ranks.h"
#include "tests/train/job_folder.h"

#include <gtest/gtest.h>

namespace braid::train {
namespace {

TEST(TracedTrainer, AgreesWithOneProcessOnEveryAxis) {
  constexpr const char* kMixtral =
      "model = {architecture = 'mixtral', dim = 16, heads = 4, kv_heads = 2, ffn = 7, experts = 5, vocabulary = 97, "
      "balance_loss = 0.5}";
  constexpr const char* kDeepSeek =
      "model = {architecture = 'deepseek_v3', dim = 24, heads = 3, ffn = 10, experts = 4, vocabulary = 97, "
      "balance_loss = 0.5}";
  for (const auto& [options, model] :
       {std::pair("--parallel.pp 2 --parallel.tp 2", kMixtral),
        {"--parallel.pp 2 --parallel.dp_shard 2 --parallel.ep 2 --parallel.schedule ZB-H1 --training.recompute full",
         kDeepSeek},
        {"--parallel.pp 2 --parallel.cp 2 --parallel.tp 2 --training.recompute selective", test::JobFolder::kGpt2},
        {"--parallel.cp 3 --parallel.ep 3 --data.path pairs.jsonl --parallel.pp 2 --parallel.split_points layers.1.mlp",
         kMixtral},
        {"--parallel.cp 2 --parallel.ep 2 --parallel.tp 2 --lora.rank 2 --lora.dropout 0.2", kMixtral},
        {"--parallel.pp 2 --parallel.cp 2 --parallel.ep 2 --parallel.tp 2 --parallel.sequence_parallel false",
         kDeepSeek}}) {
    const test::TestJob job(
        std::string(options) + " --parallel.split_mode tracer --model.layers 3 --training.global_batch 5", model);
    test::on_ranks(static_cast<int>(job.config.ranks()), [&, options = options](const Group& world) {
      Verifier verifier(job, world);
      for (int step = 0; step < 2; ++step) EXPECT_TRUE(verifier.step().agrees(2e-5)) << options;
    });
  }
}

}  // namespace
}  // namespace braid::train
