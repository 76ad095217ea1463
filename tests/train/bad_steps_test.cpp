#include "run/bad_steps.h"

#include "tests/helpers/ranks.h"
#include "tests/train/bits.h"
#include "tests/train/job_folder.h"

namespace braid::train {
namespace {

/// An x for each of the steps with those norms that is skipped, and a dot for each other.
std::string skipped_among(const std::vector<double>& norms, const std::string& options) {
  const Config config = test::JobFolder().load(options);
  BadSteps bad_steps(config);
  std::string marks;
  for (const double norm : norms) {
    const Metrics metrics{.trained_tokens = 1, .grad_norm = norm};
    marks += bad_steps.judge(metrics).empty() ? '.' : 'x';
    bad_steps.record(metrics);
  }
  return marks;
}

TEST(BadSteps, AreSpikesAndWhatIsNotFinite) {
  const std::vector<double> norms = {1, 50, 1, NAN, 1, 1, 1, 1, 1, 9, 11, INFINITY, 1};
  EXPECT_EQ(skipped_among(norms, "--training.skip_bad_steps true"), "...x......xx.");
  EXPECT_EQ(skipped_among(norms, "--training.skip_bad_steps true --training.spike_factor 0"), "...x.......x.");
  EXPECT_EQ(skipped_among(norms, ""), ".............");
}

TEST(BadSteps, NeverStopTheTrainingForGood) {
  std::vector<double> norms(32, 1);
  norms.resize(50, 100);
  EXPECT_EQ(skipped_among(norms, "--training.skip_bad_steps true").substr(32), std::string(16, 'x') + "..");
  EXPECT_EQ(skipped_among(std::vector<double>(11, NAN), "--training.skip_bad_steps true"), std::string(10, 'x') + ".");
}

TEST(BadSteps, OneRanksOverflowIsSkippedOnAllAndLeavesNoTrace) {
  const auto bits_of = [](const std::string& layout) {
    const test::TestJob job(
        "--training.skip_bad_steps true --training.reproducible true --optimizer.name muon " + layout,
        test::JobFolder::kRouted);
    test::Bits bits;
    test::on_ranks(static_cast<int>(job.config.ranks()), [&](const Group& world) {
      Trainer trainer(job, world);
      trainer.start();
      trainer.step();
      const at::Tensor weight = trainer.parameters().back().local().detach();
      const at::Tensor before = weight.clone();
      if (world.rank() == world.size() - 1) weight.fill_(NAN);
      EXPECT_THAT(trainer.step().skipped, testing::HasSubstr("not finite"));
      if (world.rank() == world.size() - 1) weight.copy_(before);
      EXPECT_TRUE(weight.equal(before));
      EXPECT_EQ(trainer.cursor(), 2 * job.config.training.global_batch);
      bits.take_steps(trainer, world, 2);
    });
    return bits.texts();
  };
  const auto alone = bits_of("");
  EXPECT_EQ(bits_of("--parallel.dp_replicate 2 --parallel.dp_shard 2 --parallel.pp 2"), alone);
  EXPECT_EQ(bits_of("--parallel.dp_shard 3"), alone);
}

}  // namespace
}  // namespace braid::train
