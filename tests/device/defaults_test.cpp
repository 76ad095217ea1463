// What a job takes from the GPUs that it finds: its dtype, its microbatch, and the peak of which its MFU is a share.

#include <braid/checkpoint/checkpoint.h>

#include "job/gpus.h"
#include "plan/fit.h"
#include "run/trainer.h"
#include "run/utilisation.h"
#include "tests/helpers/errors.h"
#include "tests/mock/ranks.h"
#include "tests/train/job_folder.h"

namespace braid::test {
namespace {

/// The job as `braid train` opens it on such GPUs.
train::Job open_on_gpus(const JobFolder& folder, const std::string& options, const mock::Options& gpus = {}) {
  const train::Config settings = folder.load(options);
  train::Config config;
  const auto ask = [&](const Group& world) {
    const train::Config own = train::with_gpus(settings, world);
    if (world.rank() == 0) config = own;
  };
  on_mock(settings.ranks(), ask, gpus);
  const train::RunFolder held(config.job.output);
  train::RunCache cache(held);
  train::Job job = train::Job::open(config, cache, train::SavedRun::find(config, cache));
  cache.commit();
  train::fit_microbatch(job);
  return job;
}

class BillionParameters : public ::testing::Test {
 protected:
  BillionParameters() { detail::write_file(folder_ / "text", std::string(5000, 'a')); }

  train::Job open(const std::string& options, const mock::Options& gpus) const {
    return open_on_gpus(folder_, "--training.seq_len 4096 --training.global_batch 64 " + options, gpus);
  }
  int64_t microbatch(const std::string& options, std::vector<double> gigabytes) const {
    for (double& size : gigabytes) size *= 1e9;
    return open(options, {.free_memory = gigabytes}).layout.microbatch;
  }

  JobFolder folder_{"model.flavour = '1B'"};
};

TEST_F(BillionParameters, TheMicrobatchIsWhatKeepsAGpuBusyIfThatFits) {
  EXPECT_EQ(microbatch("", {80}), 2);
  EXPECT_EQ(microbatch("", {800}), 2);
  EXPECT_EQ(microbatch("--training.seq_len 512", {80}), 16);
  EXPECT_EQ(microbatch("", {36}), 1);
  EXPECT_EQ(microbatch("", {1}), 1);
}

TEST_F(BillionParameters, WhatSavesMemoryAllowsALargerMicrobatch) {
  EXPECT_EQ(microbatch("--optimizer.offload true", {36}), 2);
  EXPECT_EQ(microbatch("--training.recompute full", {36}), 2);
  EXPECT_EQ(microbatch("--training.dtype float32", {45}), 1);
}

TEST_F(BillionParameters, FsdpTakesTheMostThatTheFullestGpuHolds) {
  const int64_t on_empty_gpus = microbatch("--parallel.dp_shard 2", {80, 80});
  EXPECT_GE(on_empty_gpus, 6);
  EXPECT_LT(on_empty_gpus, microbatch("--parallel.dp_shard 2", {140, 140}));
  EXPECT_LT(microbatch("--parallel.dp_shard 2", {80, 40}), on_empty_gpus);
}

TEST_F(BillionParameters, NoMemoryChangesAMicrobatchThatIsGivenOrMustBeReproduced) {
  for (const double gigabytes : {1, 800}) {
    EXPECT_EQ(microbatch("--training.microbatch 8", {gigabytes}), 8);
    EXPECT_EQ(microbatch("--training.reproducible true --training.seq_len 1024", {gigabytes}), 4);
  }
}

TEST_F(BillionParameters, ATokenTakesSixFlopsForEachWeightAndThoseOfCausalAttention) {
  const double weights = (16 * 2048 * ((2 * 2048) + (2 * 512) + (3 * 8192.0))) + (2048 * 128256.0);
  const double attention = 16 * 12 * 2048 * (4096 / 2.0);
  for (const char* options : {"", "--training.recompute full --parallel.tp 2"})
    EXPECT_DOUBLE_EQ(train::flops_per_token(open(options, {})), (6 * weights) + attention);
}

TEST(Defaults, AGpuWithoutBfloat16ComputesInFloat32) {
  EXPECT_EQ(open_on_gpus(JobFolder(), "", {.has_bfloat16 = false}).layout.precision.compute_dtype, std::nullopt);
  EXPECT_EQ(open_on_gpus(JobFolder(), "").layout.precision.compute_dtype, at::kBFloat16);
}

void save_a_step_on_the_cpu(const JobFolder& folder, const std::string& options) {
  const train::Job job = folder.open(options);
  on_ranks(1, [&](const Group& world) {
    train::Trainer trainer(job, world);
    trainer.start();
    trainer.step();
    Checkpoints(folder / "run" / train::kCheckpointsFolder, world).save(trainer.state(), 1);
  });
}

TEST(Defaults, ARunThatBeganOnTheCpuKeepsItsDtypeOnAGpu) {
  const JobFolder folder;
  save_a_step_on_the_cpu(folder, "");
  const train::Job resumed = open_on_gpus(folder, "");
  EXPECT_TRUE(resumed.resumption);
  EXPECT_EQ(resumed.config.training.dtype, "float32");
  EXPECT_THROW(open_on_gpus(folder, "--training.dtype bfloat16"), UsageError);
}

TEST(Defaults, AReproducibleRunKeepsItsMicrobatchAndChangesItsDeviceOnlyOnRequest) {
  const JobFolder folder;
  const std::string job = "--training.reproducible true ";
  save_a_step_on_the_cpu(folder, job + "--training.microbatch 3");
  EXPECT_THAT([&] { open_on_gpus(folder, job); }, throws("job.device from cpu to cuda"));
  EXPECT_EQ(open_on_gpus(folder, job + "--job.allow_changes true").layout.microbatch, 3);
  const train::Job other = open_on_gpus(folder, job + "--job.allow_changes true --training.microbatch 2");
  EXPECT_THAT(other.resumption->report.at(0),
              ::testing::HasSubstr("training.microbatch from 3 to 2, which gives other bits"));
}

TEST(Defaults, TheEstimateThatChoosesTheMicrobatchIsNearThePeakOfTheTensors) {
  for (const std::string options : {"", "--optimizer.offload true", "--training.recompute selective",
                                    "--training.recompute full", "--parallel.dp_shard 2", "--parallel.dp_replicate 2",
                                    "--parallel.tp 2", "--parallel.pp 2", "--model.architecture qwen3"}) {
    const JobFolder folder("model = {dim = 64, layers = 4, heads = 4, kv_heads = 2, ffn = 256, vocabulary = 1000}");
    const train::Job job =
        open_on_gpus(folder, "--training.seq_len 128 --training.global_batch 8 --training.microbatch 2 " + options);
    on_mock(job.config.ranks(), [&](const Group& world) {
      train::Trainer trainer(job, world);
      trainer.start();
      for (int step = 0; step < 2; ++step) trainer.step();
      const at::Tensor peak = at::tensor(static_cast<double>(mock::take_peak_bytes(world.rank())));
      world.all_reduce(peak, Reduce::Max).wait();
      EXPECT_NEAR(train::estimate_tensor_bytes(job) / peak.item<double>(), 1.05, 0.1) << options;
    });
  }
}

TEST(Mfu, ThePeakIsTheDataSheetsOrTheUsers) {
  const auto tflops = [](const std::string& name, const std::string& options = "") {
    train::Config config = JobFolder().load(options);
    config.gpus = {.names = {name, name}, .have_bfloat16 = true};
    return train::peak_flops(config).value_or(0) / 2e12;
  };
  EXPECT_EQ(tflops("NVIDIA H100 80GB HBM3"), 989);
  EXPECT_EQ(tflops("NVIDIA H100 80GB HBM3", "--training.dtype float32"), 67);
  EXPECT_EQ(tflops("NVIDIA H100 PCIe"), 756);
  EXPECT_EQ(tflops("NVIDIA A100-SXM4-80GB"), 312);
  EXPECT_EQ(tflops("NVIDIA GB200"), 2500);
  for (const char* unknown :
       {"NVIDIA L40", "NVIDIA RTX A4000", "NVIDIA RTX A1000", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"}) {
    EXPECT_EQ(tflops(unknown), 0) << unknown;
    EXPECT_EQ(tflops(unknown, "--metrics.peak_tflops 50"), 50) << unknown;
  }
}

TEST(Mfu, AStepReportsItsShareOfAllGpusPeak) {
  const JobFolder folder;
  const train::Job job = open_on_gpus(folder, "--parallel.dp_shard 2", {.name = "NVIDIA L4"});
  on_mock(2, [&](const Group& world) {
    train::Trainer trainer(job, world);
    trainer.start();
    const train::Metrics metrics = trainer.step();
    EXPECT_DOUBLE_EQ(metrics.mfu.value_or(0), metrics.tokens_per_second * train::flops_per_token(job) / 242e12);
  });
}

}  // namespace
}  // namespace braid::test
