// The test of the tests: each wait of the library and the trainer is removed in turn, which must make a program fail.
// A new wait for tensors on a GPU needs a program here that comes to it.

#include "run/trainer.h"
#include "tests/composition/fixture.h"
#include "tests/mock/ranks.h"
#include "tests/train/job_folder.h"

namespace braid::test {
namespace {

struct Scenario {
  std::string name;
  std::function<void(Group)> body;
  int64_t ranks = 2;
};

Scenario training(const std::string& options) {
  const auto job =
      std::make_shared<TestJob>("--model.layers 2 --training.global_batch 4 --validation.fraction 0.05 " + options);
  const auto body = [job](const Group& world) {
    train::Trainer trainer(*job, world);
    trainer.start();
    for (int step = 0; step < 2; ++step) trainer.step();
    train::Interruptions interruptions(world);
    trainer.validate(interruptions);
  };
  return {options, body, job->config.ranks()};
}

at::Tensor input_for(const Group& world) { return random({4, kWidth}, world.rank()).to(world.device()); }

void throw_in_backward(const at::Tensor& input, const std::function<at::Tensor(const at::Tensor&)>& model) {
  const at::Tensor first = input.detach().requires_grad_() * 2;
  first.register_hook([](const at::Tensor& /*gradient*/) { throw UsageError("backward is interrupted"); });
  try {
    model(first).sum().backward();
  } catch (const UsageError&) {
    model(input).sum().backward();
  }
}

void leave_fsdps_usual_order(const Group& world) {
  const Layers layers = MlpStack(3)->as_layers();
  to_device(layers, world.device());
  const FullyShardedLayers sharded = fully_shard(layers, world);
  const at::Tensor input = input_for(world);
  // The second layer is prefetched, and not used.
  forward({layers[0]}, {input})[0].sum().backward();
  // The last layer changes while it is gathered.
  sharded[layers[2].name()].set_reshard_after_forward(false);
  forward({layers[2]}, {input});
  for (const Parameter& parameter : layers[2].parameters()) parameter.local().detach().mul_(2);
  forward({layers[2]}, {input})[0].sum().backward();
  throw_in_backward(input, [&](const at::Tensor& x) { return forward(layers, {x})[0]; });
  sharded.full_state();
}

Scenario ddp(const std::string& name, const DataParallelOptions& options, bool with_buffer_hook = false) {
  const auto body = [=](const Group& world) {
    MlpStack net(2);
    net->register_buffer("counts", at::zeros({2}));
    net->to(world.device());
    DataParallel model(net, world, options);
    const auto sum_buffers = [world](const NamedTensors& buffers) {
      return std::vector{world.all_reduce(buffers.at("counts"))};
    };
    if (with_buffer_hook) model.add_buffer_hook(sum_buffers);
    const at::Tensor input = input_for(world);
    for (int step = 0; step < 2; ++step) model(input).sum().backward();
    throw_in_backward(input, [&](const at::Tensor& x) { return model(x); });
    // A backward inside the backward adds to gradients whose buckets have been sent.
    const at::Tensor first = input.detach().requires_grad_() * 2;
    const at::Tensor inner = model(input).sum();
    first.register_hook([inner](const at::Tensor& /*gradient*/) { inner.backward(); });
    model(first).sum().backward();
  };
  return {name, body};
}

void parallelize_a_model_that_returns_its_output(const Group& world) {
  const Layers layers = MlpStack(1)->as_layers();
  parallelize(layers, world, mlp_plan());
  to_device(layers, world.device());
  forward(layers, {random({4, kWidth}, 0).to(world.device())})[0].sum().backward();
}

void swap_the_ranks_of_two_stages(const Group& world) {
  const Layers layers = MlpStack(2)->as_layers();
  to_device(layers, world.device());
  schedule::Schedule schedule = schedule::generate("GPipe", {.ranks = 2});
  for (int turn = 0; turn < 2; ++turn) {
    Pipeline(balance(layers, 2), schedule, world, squared_error).step({{input_for(world)}, {input_for(world)}});
    std::ranges::reverse(schedule.ranks);
  }
}

void upload_and_free_at_once(const Group& world) {
  Tensors batch = {at::ones({4})};
  copy_async(batch, world.device()).wait();
  batch[0].sum();
}

std::vector<Scenario> scenarios() {
  return {{"a dropped future", [](const Group& world) { world.all_reduce(input_for(world)); }},
          {"an upload", upload_and_free_at_once, 1},
          {"FSDP", leave_fsdps_usual_order},
          {"tensor parallelism", parallelize_a_model_that_returns_its_output},
          {"two pipelines", swap_the_ranks_of_two_stages},
          ddp("DDP", {.bucket_bytes = 600}),
          ddp("DDP with hooks", {.gradient_hook = bf16_hook}, /*with_buffer_hook=*/true),
          ddp("PowerSGD", {.gradient_hook = power_sgd_hook({.rank = 1, .start_step = 0})}),
          training("--parallel.dp_replicate 2"),
          training("--parallel.dp_shard 2"),
          training("--parallel.dp_shard 2 --training.dtype bfloat16 --optimizer.offload true"),
          training("--parallel.cp 2"),
          training("--parallel.tp 2 --parallel.sequence_parallel false"),
          training("--parallel.tp 2 --parallel.sequence_parallel true"),
          training("--parallel.dp_shard 2 --parallel.ep 2 --model.architecture mixtral --model.experts 3"),
          training("--parallel.pp 2 --model.tie_embeddings true")};
}

/// The library tells the allocator of a side stream only if a future is dropped. A host that runs ahead cannot use that
/// memory again, so none of the library's own futures may be.
constexpr const char* kDroppedFuture = "record_stream for a side stream";

bool fails_without(const std::string& wait, const Scenario& scenario) {
  try {
    on_mock(scenario.ranks, scenario.body, {.removed_wait = wait}, {.timeout = std::chrono::seconds(10)});
    return scenario.name != "a dropped future" && mock::report().waits.contains(kDroppedFuture);
  } catch (const std::exception&) {
    return true;
  }
}

TEST(Waits, RemovingAnyOneMakesAProgramFail) {
  std::map<std::string, std::vector<Scenario>> users;
  for (const Scenario& scenario : scenarios()) {
    SCOPED_TRACE(scenario.name);
    on_mock(scenario.ranks, scenario.body);
    for (const std::string& wait : mock::report().waits) users[wait].push_back(scenario);
  }
  ASSERT_EQ(users[kDroppedFuture].size(), 1) << users[kDroppedFuture].back().name;
  EXPECT_GE(users.size(), 40) << "the programs no longer come to the waits that they were written for";
  for (const auto& [wait, scenarios] : users) {
    EXPECT_TRUE(std::ranges::any_of(scenarios, std::bind_front(fails_without, wait)))
        << "nothing fails without: " << wait;
  }
}

}  // namespace
}  // namespace braid::test
