// Jobs that mix pipeline, data, context, tensor and expert parallelism, against one process on plain operators.

#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/counter.h>
#include <braid/schedule/generators.h>

#include "run/verify.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/ranks.h"
#include "tests/train/bits.h"
#include "tests/train/job_folder.h"

#include <random>

namespace braid::train {
namespace {

constexpr const char* kAnyFamily = "model = {dim = 24, layers = 2, heads = 4, ffn = 35, vocabulary = 97}";
constexpr const char* kSmallDeepSeek =
    "model = {architecture = 'deepseek_v3', dim = 20, layers = 3, heads = 3, head_dim = 10, rope_dim = 4, value_dim = "
    "6, "
    "query_rank = 7, kv_rank = 9, ffn = 35, vocabulary = 97, experts = 5, active_experts = 2, expert_ffn = 11, "
    "shared_experts = 1, dense_layers = 1, balance_loss = 0.05}";

void expect_steps_of_one_process(const std::string& options, const char* model, Backend backend = Backend::Shm) {
  SCOPED_TRACE(options);
  const test::TestJob job(options + " --optimizer.lr 0.01", model);
  const auto run = [&](const Group& world) {
    Verifier verifier(job, world);
    for (int step = 1; step <= 2; ++step) {
      const StepComparison found = verifier.step();
      if (world.rank() != 0) continue;
      EXPECT_TRUE(found.agrees(verify_tolerance(job.config)))
          << options << "\nstep " << step << ": loss " << found.loss << " for " << found.plain_loss << ", "
          << found.errors[0].name << " " << found.errors[0].relative;
    }
  };
  test::on_ranks(static_cast<int>(job.config.ranks()), run, backend);
}

/// Draws a model, a batch and a layout of at most 12 ranks, as options for `kAnyFamily`.
class RandomJob {
 public:
  explicit RandomJob(uint32_t seed) : random_(seed) {
    draw_layout(draw_model());
    pick("training.seq_len", {"3", "7", "9", "16", "21"});
    pick("training.global_batch", {"1", "3", "5"});
    pick("training.microbatch", {"1", "2"});
    pick("training.recompute", {"none", "selective", "full"});
    pick("training.reproducible", {"false", "false", "true"});
    if (chance(3)) pick("data.path", {test::JobFolder::kPairs});
    if (chance(4)) pick("lora.rank", {"2", "3 --lora.dropout 0.2"});
    pick("training.z_loss", {"0", "0.1"});
  }

  const std::string& options() const { return options_; }

 private:
  int between(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }
  bool chance(int one_in) { return between(1, one_in) == 1; }
  int set(std::string_view key, int value) {
    options_ += fmt::format(" --{} {}", key, value);
    return value;
  }
  std::string pick(std::string_view key, const std::vector<std::string>& values) {
    const std::string& value = values[random_() % values.size()];
    options_ += fmt::format(" --{} {}", key, value);
    return value;
  }

  /// Returns the number of experts, which is 1 for a dense model.
  int draw_model() {
    const std::string family =
        pick("model.architecture", {"mixtral", "qwen3_moe", "olmoe", "deepseek_v3", "deepseek_v3", "gemma2", "gpt2"});
    if (chance(3)) pick("model.dropout", {"0.2"});
    if (family == "gpt2") return 1;
    if (family != "olmoe") set("model.head_dim", 2 * between(3, 5));
    if (family == "deepseek_v3") {
      pick("model.rope_dim", {"2 --model.value_dim 5 --model.kv_rank 9", "4 --model.value_dim 8 --model.kv_rank 6"});
      pick("model.query_rank", {"0", "7"});
      set("model.shared_experts", between(0, 2));
      set("model.dense_layers", between(0, 1));
    } else {
      pick("model.kv_heads", {"1", "2", "4"});
    }
    if (family == "gemma2" || family == "mixtral") set("model.sliding_window", between(2, 12));
    if (family == "gemma2") return 1;
    const int experts = set("model.experts", between(3, 7));
    set("model.active_experts", between(2, 3));
    set("model.expert_ffn", between(2, 13));
    pick("model.balance_loss", {"0", "0.1"});
    return experts;
  }

  void draw_layout(int experts) {
    constexpr int kMostRanks = 12;
    Degrees degrees;
    do {
      degrees = {between(1, 2), between(1, 2), between(1, 3), between(1, 3), between(1, 2), between(1, experts)};
    } while (degrees.ranks() > kMostRanks || degrees.shard_ranks() % degrees.ep != 0 || degrees.cp * degrees.ep == 1);
    for (const Axis& axis : kAxes) set(fmt::format("parallel.{}", axis.name), static_cast<int>(degrees.*axis.degree));
    set("parallel.ep", static_cast<int>(degrees.ep));
    pick("parallel.schedule", schedule::names());
    pick("parallel.split_mode", {"manual", "manual", "tracer"});
    pick("parallel.sequence_parallel", {"false", "true"});
    pick("parallel.accumulation", {"unsharded", "sharded", "reduced"});
    pick("parallel.reshard_after_forward", {"true", "false"});
  }

  std::mt19937 random_;
  std::string options_;
};

// `--gtest_repeat` and `--gtest_shuffle` together draw other jobs in each repetition.
TEST(FiveAxes, RandomJobsHaveTheGradientsOfOneProcess) {
  constexpr uint32_t kJobs = 40;
  const uint32_t first = GTEST_FLAG_GET(shuffle) ? kJobs * testing::UnitTest::GetInstance()->random_seed() : 0;
  for (uint32_t seed = first; seed < first + kJobs; ++seed) {
    const std::string options = RandomJob(seed).options();
    EXPECT_NO_THROW(expect_steps_of_one_process(options, kAnyFamily, seed % 8 == 7 ? Backend::Gloo : Backend::Shm))
        << options;
  }
}

TEST(FiveAxes, EveryDegreeMayBeAboveOneAtOnce) {
  expect_steps_of_one_process(
      "--parallel.pp 2 --parallel.dp_replicate 2 --parallel.dp_shard 2 --parallel.cp 2 --parallel.tp 2 --parallel.ep 2 "
      "--training.global_batch 7 --training.microbatch 1 --data.path pairs.jsonl",
      kSmallDeepSeek);
}

TEST(FiveAxes, EveryScheduleRunsContextAndExpertParallelism) {
  for (const std::string& name : schedule::names()) {
    expect_steps_of_one_process(
        "--parallel.pp 2 --parallel.cp 2 --parallel.ep 2 --training.global_batch 4 --parallel.schedule " + name,
        kSmallDeepSeek);
  }
}

TEST(FiveAxes, Bfloat16StaysNearOneProcess) {
  for (const char* layout :
       {"--parallel.dp_shard 2 --parallel.ep 2 --training.recompute selective",
        "--parallel.pp 2 --parallel.cp 2 --parallel.tp 2 --parallel.ep 2 --parallel.schedule ZB-H1"})
    expect_steps_of_one_process(fmt::format("--training.dtype bfloat16 {}", layout), kSmallDeepSeek);
}

/// The bits of a run that takes two steps in each of `layouts`, and goes from one to the next through a checkpoint.
std::map<std::string, std::string> bits_across(const std::string& fixed, const std::vector<std::string>& layouts,
                                               std::vector<double>* losses = nullptr) {
  const test::JobFolder folder(kSmallDeepSeek);
  test::Bits bits;
  for (const std::string& layout : layouts) {
    const Job job = folder.open(fmt::format("--training.microbatch 2 --optimizer.lr 0.01 {} {}", fixed, layout));
    test::on_ranks(static_cast<int>(job.config.ranks()), [&](const Group& world) {
      Trainer trainer(job, world);
      Checkpoints checkpoints(folder / "saved", world);
      if (!checkpoints.resume(trainer.state())) trainer.start();
      const double loss = trainer.step().loss;
      if (losses != nullptr && world.rank() == 0) losses->push_back(loss);
      bits.take_steps(trainer, world, 1);
      checkpoints.save(trainer.state(), trainer.steps());
    });
  }
  return bits.texts();
}

TEST(FiveAxes, ReproducibleModeGivesTheSameBitsWhileCpAndEpStayFixed) {
  const std::string fixed = "--training.reproducible true --data.path pairs.jsonl --parallel.cp 2 --parallel.ep ";
  EXPECT_EQ(bits_across(fixed + "2", {"", "", ""}),
            bits_across(fixed + "2", {"--parallel.dp_shard 3 --training.recompute full", "--parallel.dp_replicate 2",
                                      "--parallel.pp 2 --parallel.schedule ZBVZeroBubble"}));
  // Here an expert's rows come from two microbatches.
  EXPECT_EQ(bits_across(fixed + "4", {"--parallel.dp_shard 2", "--parallel.dp_shard 2"}),
            bits_across(fixed + "4", {"--parallel.dp_shard 4", "--parallel.dp_replicate 2 --parallel.dp_shard 2"}));
}

TEST(FiveAxes, MuonHasTheSameBitsInEveryLayoutWithTheSameCpAndTp) {
  const std::string fixed =
      "--optimizer.name muon --training.z_loss 0.01 --training.reproducible true --parallel.cp 2 --parallel.tp 2 "
      "--parallel.ep 2";
  EXPECT_EQ(bits_across(fixed, {"", ""}),
            bits_across(fixed, {"--parallel.dp_shard 3", "--parallel.dp_replicate 2 --parallel.pp 2"}));
}

TEST(FiveAxes, ACheckpointResumesWithOtherDegrees) {
  std::vector<double> alone;
  std::vector<double> moved;
  bits_across("", {"", "", "", ""}, &alone);
  bits_across("",
              {"--parallel.dp_shard 3 --parallel.ep 3", "--parallel.cp 2 --parallel.tp 2 --parallel.pp 2",
               "--parallel.dp_shard 2 --parallel.cp 2 --parallel.ep 2", ""},
              &moved);
  EXPECT_THAT(moved, testing::Pointwise(testing::DoubleNear(2e-5), alone));
}

TEST(FiveAxes, ARoutedBlockHasTwoAllToAllsEachWayAndGathersNoExperts) {
  const test::TestJob job("--parallel.dp_shard 2 --parallel.ep 2 --training.global_batch 2", kSmallDeepSeek);
  test::on_ranks(2, [&](const Group& world) {
    Trainer trainer(job, world);
    trainer.start();
    const CommCounter counter;
    trainer.step();
    constexpr int kRoutedBlocks = 2;
    EXPECT_EQ(counter.count("ep", Operation::AllToAll), 4 * kRoutedBlocks);
    EXPECT_EQ(counter.count("ep", Operation::AllGather), kRoutedBlocks);
    EXPECT_EQ(counter.count("dp_shard/ep", Operation::AllGather), 0);
  });
}

TEST(FiveAxes, ImpossibleDegreesAreRefusedWithTheArithmetic) {
  const auto opening = [](const char* options, const char* model = kSmallDeepSeek) {
    return [=] { const test::TestJob job(options, model); };
  };
  EXPECT_THAT(opening("--parallel.dp_shard 3 --parallel.cp 2 --parallel.ep 4"),
              test::throws("3 x 2 = 6", "dp_shard to a multiple of 2", "parallel.ep to 1 or 2 or 3"));
  EXPECT_THAT(opening("--parallel.dp_shard 8 --parallel.ep 8"), test::throws("parallel.ep = 8", "a block has 5"));
  EXPECT_THAT(opening("--parallel.dp_shard 2 --parallel.ep 2", kAnyFamily), test::throws("this Llama has none"));
  EXPECT_THAT(opening("--parallel.cp 10"), test::throws("parallel.cp = 10", "training.seq_len is 9"));
}

}  // namespace
}  // namespace braid::train
