#include <braid/checkpoint/checkpoint.h>
#include <braid/data_parallel/sync_batch_norm.h>
#include <braid/schedule/generators.h>

#include "run/verify.h"
#include "tests/composition/fixture.h"
#include "tests/device/devices.h"
#include "tests/helpers/errors.h"

namespace braid::test {

void Device::expect_plain_steps(const std::string& options, const char* model, Backend backend) {
  SCOPED_TRACE(options);
  const TestJob job(options, model);
  const double tolerance = job.config.dtype() == "float32" ? 1e-4 : 0.1;
  const auto body = [&](const Group& world) {
    train::Verifier verifier(job, world);
    for (const Parameter& parameter : verifier.parameters()) EXPECT_EQ(parameter.local().device(), world.device());
    for (int step = 0; step < 2; ++step) {
      const train::StepComparison found = verifier.step();
      EXPECT_TRUE(found.agrees(tolerance))
          << options << ": " << found.errors[0].name << " " << found.errors[0].relative;
    }
  };
  on_devices(job.config.ranks(), body, backend);
}

namespace {

TEST_F(Device, EveryAxisGivesThePlainGradients) {
  for (const Backend backend : {Backend::Auto, Backend::Shm}) {
    const auto expect = [&](const std::string& options, const char* model = JobFolder::kLlama) {
      expect_plain_steps("--training.global_batch 5 --model.layers 2 " + options, model, backend);
    };
    expect("");
    expect("--parallel.dp_replicate 3 --training.microbatch 1");
    expect("--parallel.dp_replicate 2 --parallel.dp_shard 2 --training.microbatch 1");
    expect("--parallel.tp 3 --parallel.sequence_parallel false");
    expect("--parallel.pp 2 --parallel.dp_shard 2 --parallel.tp 2 --model.tie_embeddings true");
    expect(
        "--parallel.pp 2 --parallel.dp_replicate 2 --parallel.schedule ZBVZeroBubble --training.recompute selective");
    expect("--parallel.pp 2 --parallel.split_mode tracer");
    expect("--parallel.dp_shard 2 --training.dtype bfloat16 --training.recompute full");
    expect("--parallel.pp 2 --parallel.tp 2 --parallel.sequence_parallel true", JobFolder::kGpt2);
  }
}

TEST_F(Device, EveryKindOfFamilyGivesThePlainGradients) {
  for (const std::string family : {"gemma2", "gemma3_text", "olmo3"}) {
    const std::string model = "--model.layers 2 --model.sliding_window 3 --model.architecture " + family;
    expect_plain_steps(model + " --parallel.pp 2 --parallel.tp 2 --training.recompute selective");
    expect_plain_steps(model + " --parallel.dp_shard 2 --training.dtype bfloat16");
  }
}

TEST_F(Device, RoutersGiveThePlainGradientsLoadsAndBiases) {
  const std::string pairs = "--training.global_batch 5 --data.path pairs.jsonl ";
  expect_plain_steps(pairs + "--parallel.tp 2 --parallel.cp 2 --training.recompute selective", JobFolder::kRouted);
  expect_plain_steps(pairs + "--parallel.dp_replicate 2 --parallel.pp 2 --training.dtype bfloat16", JobFolder::kRouted);
}

TEST_F(Device, TracedLayersGiveThePlainGradientsOnEveryAxis) {
  const std::string traced = "--training.global_batch 5 --parallel.split_mode tracer --parallel.pp 2 ";
  expect_plain_steps(traced + "--parallel.tp 2 --training.dtype bfloat16", JobFolder::kGpt2);
  expect_plain_steps(traced + "--parallel.cp 2 --parallel.ep 2 --data.path pairs.jsonl", JobFolder::kRouted);
}

TEST_F(Device, LoraGivesThePlainGradients) {
  const std::string lora = "--lora.rank 3 --optimizer.lr 0.02 --training.global_batch 5 --model.layers 2 ";
  expect_plain_steps(lora + "--lora.dropout 0.2 --parallel.tp 2 --training.recompute selective", JobFolder::kGpt2);
  expect_plain_steps(lora + "--training.dtype bfloat16 --optimizer.offload true --parallel.dp_replicate 2");
  expect_plain_steps(lora + "--training.dtype bfloat16 --parallel.dp_shard 2 --training.recompute full");
  expect_plain_steps(lora + "--parallel.pp 2 --parallel.schedule ZB-H1 --lora.targets layers.1.mlp.down_proj");
  expect_plain_steps(lora + "--parallel.pp 2 --parallel.split_mode tracer --model.tie_embeddings true");
}

TEST_F(Device, EveryScheduleGivesThePlainGradients) {
  for (const std::string& name : schedule::names())
    expect_plain_steps("--training.global_batch 8 --parallel.pp 4 --parallel.schedule " + name);
}

TEST_F(Device, ShapesMayChangeInEveryStepOfAPipeline) {
  on_devices(3, [](const Group& world) {
    const Layers layers = tied_model(4);
    const Layers plain = tied_model(4);
    Pipeline pipeline(balance(layers, 6), "InterleavedZeroBubble", 3, world, squared_error);
    to_device(pipeline.layers(), world.device());
    for (int step = 0; step < 3; ++step) {
      const Batch batch = random_batch(step, 7 + step);
      const at::Tensor loss = loss_of(plain, batch);
      loss.backward();
      const StepResult result =
          pipeline.step({{batch.inputs[0].to(world.device())}, {batch.targets[0].to(world.device())}});
      EXPECT_NEAR(result.loss.item<double>(), loss.item<double>(), 1e-5);
      expect_same_gradients(pipeline.parameters(), parameters(plain), world);
    }
  });
}

TEST_F(Device, DataParallelismGivesTheMeanGradientWithoutAPipeline) {
  for (const bool shards : {false, true}) {
    on_devices(2, [&](const Group& world) {
      const Layers layers = tied_model(2);
      const Layers plain = tied_model(2);
      to_device(layers, world.device());
      std::optional<DataParallel<Layers>> replicas;
      shards ? (void)fully_shard(layers, world) : (void)replicas.emplace(layers, world);
      for (int step = 0; step < 2; ++step) {
        const Batch own = part_of(random_batch(step), world);
        loss_of(plain, random_batch(step)).backward();
        loss_of(layers, {{own.inputs[0].to(world.device())}, {own.targets[0].to(world.device())}}).backward();
        expect_same_gradients(parameters(layers), parameters(plain), world);
        for (const Layers& model : {layers, plain}) descend(parameters(model));
      }
    });
  }
}

TEST_F(Device, SynchronisedBatchNormIsThatOfTheWholeBatch) {
  on_devices(2, [](const Group& world) {
    const auto make = [] {
      torch::nn::Sequential net(torch::nn::Linear(torch::nn::LinearOptions(4, 3).bias(false)),
                                torch::nn::BatchNorm1d(3));
      randomize(*net, 0);
      return net;
    };
    torch::nn::Sequential net = make();
    torch::nn::Sequential plain = make();
    sync_batch_norm(net, world);
    net->to(world.device());
    const DataParallel model(net, world);
    const at::Tensor whole = random({8, 4}, 0);
    net->forward(whole.chunk(2)[world.rank()].to(world.device())).sin().mean().backward();
    plain->forward(whole).sin().mean().backward();
    expect_same_gradients(model.parameters(), parameters(*plain), world);
    EXPECT_TRUE(close(net->buffers()[1].cpu(), plain->buffers()[1]));
  });
}

TEST_F(Device, ReplicasThatDriftApartAreNamed) {
  const auto train = [](const Group& world) {
    torch::nn::Linear net(4, 3);
    net->to(world.device());
    DataParallel model(net, world);
    net->bias.data().add_(world.rank());
    for (int step = 0; step < 2; ++step) model(at::ones({2, 4}, world.device())).sum().backward();
  };
  EXPECT_THAT([&] { on_devices(2, train); }, throws("different values of 'bias'"));
}

TEST_F(Device, ItsCheckpointResumesOnTheCpuAndBack) {
  const JobFolder folder;
  const train::Job job = folder.open("--parallel.dp_shard 2 --model.layers 2");
  std::array<std::vector<double>, 2> losses;
  const auto take_step = [&](int step, std::vector<double>& curve) {
    return [&, step](const Group& world) {
      train::Trainer trainer(job, world);
      const std::string run = &curve == losses.data() ? "mixed" : "plain";
      Checkpoints checkpoints(folder / run, world);
      if (!checkpoints.resume(trainer.state())) trainer.start();
      const double loss = trainer.step().loss;
      trainer.check_state_is_finite();
      checkpoints.save(trainer.state(), step);
      if (world.rank() == 0) curve.push_back(loss);
    };
  };
  for (int step = 1; step <= 4; ++step) {
    step == 2 ? on_ranks(2, take_step(step, losses[0])) : on_devices(2, take_step(step, losses[0]));
    on_ranks(2, take_step(step, losses[1]));
    EXPECT_NEAR(losses[0].back(), losses[1].back(), 1e-4);
  }
}

TEST_F(Device, ValidationGivesTheCpusLoss) {
  const TestJob job("--parallel.pp 2 --parallel.dp_shard 2 --model.layers 2 --validation.fraction 0.15");
  std::vector<double> losses;
  const auto validate = [&](const Group& world) {
    train::Trainer trainer(job, world);
    trainer.start();
    train::Interruptions interruptions(world);
    const double loss = trainer.validate(interruptions).at("");
    if (world.rank() == 0) losses.push_back(loss);
  };
  on_devices(4, validate);
  on_ranks(4, validate);
  EXPECT_NEAR(losses.at(0), losses.at(1), 1e-4);
}

}  // namespace
}  // namespace braid::test
