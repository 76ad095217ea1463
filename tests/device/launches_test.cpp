// Which kernels a step launches, and what replaces a kernel that cannot be used.

#include <braid/nn/recompute.h>
#include <braid/ops/ops.h>

#include "job/gpus.h"
#include "run/verify.h"
#include "tests/helpers/parity.h"
#include "tests/mock/ranks.h"
#include "tests/train/job_folder.h"

#include <torch/torch.h>

namespace braid::test {
namespace {

using ::testing::ExitedWithCode;
using Counts = std::map<std::string, int>;

constexpr const char* kJob =
    "--model.layers 2 --training.global_batch 2 --training.microbatch 1 --training.dtype bfloat16 ";

/// The launches of `work` on this rank's GPU, by kernel.
Counts launches_of(const Group& world, const std::function<void()>& work) {
  mock::take_timeline(world.rank());
  work();
  Counts counts;
  for (const mock::Launch& launch : mock::take_timeline(world.rank()).launches) ++counts[launch.name];
  return counts;
}

/// Rank 0's launches in the second step.
Counts steady_step(const std::string& options) {
  const TestJob job(kJob + options);
  Counts counts;
  on_mock(job.config.ranks(), [&](const Group& world) {
    train::Trainer trainer(job, world);
    trainer.start();
    trainer.step();
    const Counts own = launches_of(world, [&] { trainer.step(); });
    if (world.rank() == 0) counts = own;
  });
  return counts;
}

constexpr const char* kCudnn = "aten::_scaled_dot_product_cudnn_attention";
constexpr const char* kFlash = "aten::_flash_attention_forward";

TEST(Launches, AStepRunsEachFusedKernelOnceForEachUse) {
  // Two microbatches go through two blocks.
  Counts counts = steady_step("");
  EXPECT_EQ(counts["braid::rms_norm"], 10);
  EXPECT_EQ(counts["braid::rms_norm_backward"], 10);
  EXPECT_EQ(counts["braid::rope"], 12) << "in forward, and before and after attention's backward";
  EXPECT_EQ(counts[kCudnn], 4);
  EXPECT_EQ(counts["braid::gated"], 4);
  EXPECT_EQ(counts["braid::gated_backward"], 4);
  EXPECT_EQ(counts["braid::softmax"], 2);
  EXPECT_EQ(counts["braid::sum_of_squares"], 1);
  EXPECT_EQ(counts["braid::adamw"], 1);
}

TEST(Launches, NoMatrixsGradientIsAddedOrCastByALaunchOfItsOwn) {
  const auto apart_from_products = [](const std::string& options) {
    int count = 0;
    for (const auto& [name, launches] : steady_step(options))
      count += name.starts_with("aten::add") && !name.ends_with("mm") ? launches : 0;
    return count;
  };
  for (const std::string layout :
       {"", "--parallel.dp_shard 2 --training.global_batch 4 --parallel.accumulation unsharded",
        "--training.recompute selective"}) {
    // A block has seven matrices and two norms, and the second microbatch adds to each of their gradients.
    EXPECT_EQ(apart_from_products(layout + " --model.layers 3") - apart_from_products(layout), 2) << layout;
  }
}

TEST(Launches, FsdpCastsAndPacksAUnitInOneLaunchAndUnpacksItInAnother) {
  const std::string job = "--parallel.dp_shard 2 --model.ffn 36 ";
  Counts fewer = steady_step(job);
  Counts more = steady_step(job + "--model.layers 3");
  const auto of_a_block = [&](const char* name) { return more[name] - fewer[name]; };
  EXPECT_EQ(of_a_block("nccl::all_gather") + of_a_block("nccl::reduce_scatter"), 3);
  EXPECT_EQ(of_a_block("braid::copy"), 6);
  EXPECT_EQ(of_a_block("aten::copy_"), 4) << "each norm's gradient is rounded, and widened again";
}

TEST(Launches, SelectiveRecomputationKeepsAttention) {
  EXPECT_EQ(steady_step("--training.recompute selective")[kCudnn], 4);
  EXPECT_EQ(steady_step("--training.recompute full")[kCudnn], 8);
  const std::string with_window = "--model.architecture mistral --model.sliding_window 3 ";
  EXPECT_EQ(steady_step(with_window + "--training.recompute selective")[kFlash], 4);
}

TEST(Launches, SelectiveRecomputationKeepsLibTorchsOwnAttentionToo) {
  on_mock(1, [](const Group& world) {
    const auto attend = [](const Tensors& x) {
      return Tensors{at::scaled_dot_product_attention(x[0], x[0], x[0]).tanh()};
    };
    const at::Tensor heads = random({1, 2, 5, 8}, 0).to(world.device(), at::kBFloat16).requires_grad_();
    const at::Tensor expected = torch::autograd::grad({attend({heads})[0].sum()}, {heads})[0];
    const Layer layer("attention", {std::make_shared<torch::nn::Module>(), attend});
    recompute(layer, Recompute::Selective);
    EXPECT_EQ(launches_of(world, [&] { forward({layer}, {heads})[0].sum().backward(); })[kCudnn], 1);
    EXPECT_TRUE(heads.grad().cpu().equal(expected.cpu()));
  });
}

TEST(Launches, TheHostWaitsOnceInEachRoutedLayerOnlyUnderExpertParallelism) {
  const auto expect_waits = [](const std::string& options, size_t expected) {
    const TestJob job(kJob + ("--model.architecture mixtral --model.dim 16 --model.expert_ffn 16 " + options));
    on_mock(2, [&](const Group& world) {
      train::Trainer trainer(job, world);
      trainer.start();
      trainer.step();
      mock::take_timeline(world.rank());
      trainer.step();
      EXPECT_EQ(mock::take_timeline(world.rank()).host_waits.size(), expected) << options;
    });
  };
  // A rank runs one microbatch through two blocks, and then reads the loss.
  expect_waits("--parallel.dp_shard 2", 1);
  expect_waits("--parallel.dp_shard 2 --parallel.ep 2", 3);
  expect_waits("--parallel.dp_shard 2 --parallel.ep 2 --training.dtype float32", 3);
}

TEST(Launches, SegmentsTakeOneCallOfFlashAttentionAndTheHostDoesNotWait) {
  on_mock(1, [](const Group& world) {
    ops::check_gpu_kernels(world.device());
    const at::Tensor qkv = random({2, 30, 32}, 0).to(world.device(), at::kBFloat16);
    const at::Tensor segments = at::arange(60).view({2, 30}).floor_divide(7);
    mock::take_timeline(0);
    ops::packed_attention(qkv, 2, 1, {.segments = segments});
    const auto [launches, host_waits] = mock::take_timeline(0);
    EXPECT_EQ(std::ranges::count(launches, kFlash, &mock::Launch::name), 1);
    EXPECT_TRUE(host_waits.empty());
  });
}

/// Verifies two steps, prints the job's notices and the names of braid's kernels that ran, and exits with 0 if the
/// steps agree with one process. A process checks each kernel once, so this needs one of its own.
[[noreturn]] void verify_and_exit(const mock::Options& options) {
  bool agrees = true;
  try {
    const TestJob job(kJob);
    const auto body = [&](const Group& world) {
      for (const std::string& notice : train::with_gpus(job.config, world).notices) std::cerr << notice << '\n';
      train::Verifier verifier(job, world);
      const Counts counts =
          launches_of(world, [&] { agrees = verifier.step().agrees(0.05) && verifier.step().agrees(0.05); });
      std::cerr << "ran:";
      for (const auto& [name, count] : counts) std::cerr << (name.starts_with("braid::") ? " " + name.substr(7) : "");
      std::cerr << ".\n";
    };
    on_mock(1, body, options);
  } catch (const std::exception& error) {
    std::cerr << error.what();
    agrees = false;
  }
  std::_Exit(agrees ? 0 : 1);
}

class Fallback : public ::testing::Test {
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(Fallback, EachWrongKernelIsFoundAndReplaced) {
  for (const std::string kernel : {"copy", "rms_norm", "rms_norm_backward", "rope", "gated", "gated_backward",
                                   "softmax", "sum_of_squares", "adamw"}) {
    using ::testing::AllOf, ::testing::ContainsRegex, ::testing::HasSubstr, ::testing::Not;
    EXPECT_EXIT(verify_and_exit({.wrong_kernel = "braid::" + kernel}), ExitedWithCode(0),
                AllOf(HasSubstr("has failed its check, so slower"), ContainsRegex("ran: [a-z]"),
                      Not(ContainsRegex("ran:.* " + kernel + "[ .]"))))
        << kernel;
  }
}

TEST_F(Fallback, RanksThatWouldRunOtherKernelsThanEachOtherAreRefused) {
  const auto start = [](int wrong_gpu) {
    try {
      const train::Config config = JobFolder().load();
      on_mock(3, [&](const Group& world) { train::with_gpus(config, world); },
              {.wrong_kernel = "braid::adamw", .wrong_gpu = wrong_gpu});
    } catch (const UsageError& error) {
      std::cerr << error.what();
      std::_Exit(2);
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(start(2), ExitedWithCode(2),
              "on rank 2, but not on rank 0, braid's kernel for clipping and AdamW has failed");
  EXPECT_EXIT(start(-1), ExitedWithCode(0), "");
}

TEST_F(Fallback, AKernelThatCrashesEndsTheJobWithTheWayOut) {
  EXPECT_EXIT(verify_and_exit({.crashing_kernel = "braid::rope"}), ExitedWithCode(1),
              "braid's kernel for RoPE has crashed mock:0 in its check: .*Set BRAID_GPU_KERNELS=0");
}

TEST_F(Fallback, ABuildWithoutNvccSaysSoOnceAndTrains) {
  EXPECT_EXIT(verify_and_exit({.has_nvcc = false}), ExitedWithCode(0),
              "^the GPU runs LibTorch's operators in place of braid's faster kernels, since braid was built without "
              "nvcc\nran:[.]");
}

TEST_F(Fallback, TheEnvironmentCanSwitchTheKernelsOff) {
  const auto verify_with = [](const char* value) {
    setenv("BRAID_GPU_KERNELS", value, /*replace=*/1);
    verify_and_exit({.crashing_kernel = "braid::rope"});
  };
  EXPECT_EXIT(verify_with("0"), ExitedWithCode(0), "^the GPU runs only LibTorch's public operators[^\n]*\nran:[.]");
  EXPECT_EXIT(verify_with("off"), ExitedWithCode(1), "BRAID_GPU_KERNELS is 'off'; set it to 0");
}

}  // namespace
}  // namespace braid::test
