// The trainer with `parallel.cp`.

#include <braid/checkpoint/checkpoint.h>

#include "run/verify.h"
#include "tests/helpers/ranks.h"
#include "tests/train/bits.h"
#include "tests/train/job_folder.h"

#include <gmock/gmock.h>

namespace braid::train {
namespace {

TEST(ContextTrainer, AgreesWithOneProcess) {
  for (const auto& [options, model] :
       {std::pair("--parallel.cp 2 --parallel.dp_shard 2 --training.recompute selective", test::JobFolder::kGpt2),
        {"--parallel.cp 3 --parallel.dp_replicate 2 --data.path pairs.jsonl", test::JobFolder::kLlama},
        {"--parallel.cp 2 --parallel.tp 2 --parallel.pp 2 --parallel.schedule ZBVZeroBubble", test::JobFolder::kGpt2},
        {"--parallel.cp 4 --parallel.pp 2 --lora.rank 2 --lora.dropout 0.2", test::JobFolder::kLlama},
        {"--parallel.cp 2 --parallel.tp 2 --parallel.ep 2 --lora.rank 2 --lora.dropout 0.2 --model.architecture "
         "mixtral "
         "--model.experts 3 --model.active_experts 2",
         test::JobFolder::kLlama}}) {
    const test::TestJob job(std::string(options) + " --model.layers 3 --training.global_batch 5", model);
    test::on_ranks(static_cast<int>(job.config.ranks()), [&, options = options](const Group& world) {
      Verifier verifier(job, world);
      for (int step = 0; step < 2; ++step) EXPECT_TRUE(verifier.step().agrees(2e-5)) << options;
    });
  }
}

TEST(ContextTrainer, ReproducibleModeGivesTheSameBitsWithTheSameCp) {
  const auto bits_of = [](const std::string& layout, Backend backend) {
    const test::TestJob job("--training.reproducible true --model.layers 2 --parallel.cp 3 " + layout,
                            test::JobFolder::kGpt2);
    test::Bits bits;
    const auto train = [&](const Group& world) {
      Trainer trainer(job, world);
      trainer.start();
      bits.take_steps(trainer, world, 2);
    };
    test::on_ranks(static_cast<int>(job.config.ranks()), train, backend);
    return bits.texts();
  };
  const auto alone = bits_of("", Backend::Shm);
  EXPECT_EQ(bits_of("--parallel.dp_shard 2 --training.recompute full", Backend::Shm), alone);
  EXPECT_EQ(bits_of("--parallel.pp 2 --parallel.schedule ZB-H1", Backend::Gloo), alone);
}

TEST(ContextTrainer, ResumesWithAnotherCpAndValidatesAsOneProcess) {
  const test::JobFolder folder;
  const auto losses_with = [&](const std::vector<int>& degrees, const std::string& saved) {
    std::vector<double> losses;
    for (const int cp : degrees) {
      const Job job = folder.open(fmt::format("--model.layers 2 --validation.fraction 0.1 --parallel.cp {}", cp));
      test::on_ranks(cp, [&](const Group& world) {
        Trainer trainer(job, world);
        Checkpoints checkpoints(folder / saved, world);
        if (!checkpoints.resume(trainer.state())) trainer.start();
        Interruptions interruptions(world);
        const std::array both = {trainer.step().loss, trainer.validate(interruptions).at("")};
        if (world.rank() == 0) losses.insert(losses.end(), both.begin(), both.end());
        checkpoints.save(trainer.state(), trainer.steps());
      });
    }
    return losses;
  };
  EXPECT_THAT(losses_with({2, 3, 1}, "changing"),
              ::testing::Pointwise(::testing::DoubleNear(1e-5), losses_with({1, 1, 1}, "alone")));
}

}  // namespace
}  // namespace braid::train
