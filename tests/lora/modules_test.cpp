// LoRA on users' own modules.

#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/nn/dropout.h>
#include <braid/nn/gather.h>
#include <braid/nn/recompute.h>
#include <braid/ops/ops.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/tracer.h>
#include <braid/schedule/generators.h>
#include <braid/tensor_parallel/parallelize.h>

#include "tests/helpers/mlp.h"
#include "tests/lora/fixture.h"

#include <torch/torch.h>

namespace braid::test {
namespace {

using ::testing::ElementsAre;

constexpr int64_t kFeatures = MlpStackImpl::kDim;

struct TwoLinearsImpl : torch::nn::Module {
  explicit TwoLinearsImpl(bool bias = true)
      : first(register_module("first", torch::nn::Linear(torch::nn::LinearOptions(7, 11).bias(bias)))),
        second(register_module("second", torch::nn::Linear(11, 5))) {
    randomize(*this, 1);
  }

  at::Tensor forward(const at::Tensor& x) { return second(first(x).tanh()); }

  torch::nn::Linear first;
  torch::nn::Linear second;
};
TORCH_MODULE(TwoLinears);

TEST(LoraModules, AStockLinearComputesTheFormulaWithItsGradients) {
  for (const bool bias : {false, true}) {
    for (const std::vector<int64_t>& shape : {std::vector<int64_t>{7}, {4, 7}, {2, 3, 7}, {0, 7}}) {
      TwoLinears net(bias);
      add_lora(*net, {.rank = 3, .alpha = 5, .targets = {"first"}});
      fill_ups(parameters(*net));
      const at::Tensor x = random(shape, 2).requires_grad_();
      const at::Tensor output = net(x);
      output.square().sum().backward();

      const auto own = net->named_parameters();
      const auto copy = [&](const char* name) { return own[name].detach().clone().requires_grad_(); };
      const at::Tensor a = copy("first.lora_A.weight");
      const at::Tensor b = copy("first.lora_B.weight");
      const at::Tensor input = x.detach().requires_grad_();
      const at::Tensor hidden =
          at::linear(input, copy("first.weight"), net->first->bias) + (5.0 / 3 * at::linear(at::linear(input, a), b));
      const at::Tensor expected = net->second(hidden.tanh());
      expected.square().sum().backward();
      EXPECT_TRUE(close(output, expected));
      EXPECT_TRUE(close(x.grad(), input.grad()));
      EXPECT_TRUE(close(own["first.lora_A.weight"].grad(), a.grad()));
      EXPECT_TRUE(close(own["first.lora_B.weight"].grad(), b.grad()));
      EXPECT_THAT(names_of(trainable(parameters(*net))), ElementsAre("first.lora_A.weight", "first.lora_B.weight"));
      EXPECT_FALSE(net->first->weight.grad().defined());
    }
  }
}

TEST(LoraModules, EveryWayToMultiplyByTheWeightHasTheAdapter) {
  TwoLinears net;
  add_lora(*net, {.rank = 2});
  fill_ups(parameters(*net));
  const at::Tensor x = random({4, 7}, 2);
  const at::Tensor weight = net->first->weight;
  const at::Tensor bias = net->first->bias;
  const at::Tensor expected = net->first(x);
  EXPECT_FALSE(close(at::linear(x, weight.clone(), bias), expected));
  EXPECT_TRUE(close(at::linear(x, weight, bias), expected));
  EXPECT_TRUE(close(ops::linear(x, weight, bias), expected));
  EXPECT_TRUE(close(ops::packed_linear(x, {weight, weight.clone()}).narrow(1, 0, 11) + bias, expected));
  EXPECT_TRUE(close(at::addmm(bias, x, weight.t(), 2, 2), 2 * expected));
  net->to(at::kDouble);
  const c10::InferenceMode inference;
  EXPECT_TRUE(close(net->first(x.to(at::kDouble)).to(at::kFloat), expected));
}

TEST(LoraModules, AdaptersStartWithoutEffectAndFromTheSeedAlone) {
  const auto first_a = [](uint64_t seed, const std::vector<std::string>& targets) {
    TwoLinears net;
    const at::Tensor before = net(random({4, 7}, 2));
    add_lora(*net, {.rank = 400, .targets = targets, .seed = seed});
    EXPECT_TRUE(close(net(random({4, 7}, 2)), before, 1e-6));
    return net->named_parameters()["second.lora_A.weight"];
  };
  EXPECT_TRUE(first_a(1, {}).equal(first_a(1, {"second"})));
  EXPECT_FALSE(first_a(1, {}).equal(first_a(2, {})));
  EXPECT_NEAR(first_a(1, {}).var().item<double>(), 1.0 / (3 * 11), 2e-3);
}

TEST(LoraModules, MergingKeepsTheOutputsAndRemovesTheAdapters) {
  TwoLinears net;
  const Layer layer("net", net);
  const std::vector<std::string> names = names_of(layer.parameters());
  add_lora(layer, {.rank = 3});
  fill_ups(layer.parameters());
  const at::Tensor x = random({4, 7}, 2);
  const at::Tensor before = layer({x})[0];
  merge_lora({layer});
  EXPECT_EQ(names_of(layer.parameters()), names);
  EXPECT_TRUE(close(net(x), before));
  add_lora(layer, {.rank = 2});
  EXPECT_TRUE(close(net(x), before));
}

TEST(LoraModules, AThawedWeightGetsItsGradient) {
  TwoLinears net;
  TwoLinears plain;
  add_lora(*net, {.rank = 3});
  net->first->weight.requires_grad_(true);
  for (TwoLinears model : {net, plain}) model(random({4, 7}, 2)).square().sum().backward();
  EXPECT_TRUE(close(net->first->weight.grad(), plain->first->weight.grad()));
}

TEST(LoraModules, DropoutWithoutALayerDrawsFromTheGeneratorAndOnlyInTraining) {
  TwoLinears net;
  add_lora(*net, {.rank = 3, .dropout = 0.5});
  fill_ups(parameters(*net));
  const at::Tensor x = random({1, 7}, 2);
  const at::Tensor drawn = net->first(x.expand({20000, 7}));
  EXPECT_GT(drawn.std(0).min().item<double>(), 0.01);
  net->eval();
  EXPECT_TRUE(close(drawn.mean(0, /*keepdim=*/true), net->first(x), 0.02));
}

TEST(LoraModules, LayersMayShareAModuleButTargetsMayNotShareAWeight) {
  const torch::nn::Linear twice(4, 4);
  const Layers layers = {{"one", twice}, {"two", twice}};
  add_lora(layers, {});
  EXPECT_THAT(names_of(trainable(parameters(layers))), ElementsAre("one.lora_A.weight", "one.lora_B.weight"));

  torch::nn::Linear first(4, 4);
  torch::nn::Linear other(4, 4);
  other->weight = first->weight;
  const Layers tied = {{"one", first}, {"two", other}};
  EXPECT_THAT([&] { add_lora(tied, {.targets = {"two"}}); }, throws("'one' and 'two' share"));
}

TEST(LoraModules, MistakesAreRefused) {
  const auto adapt = [](const LoraOptions& options) { add_lora(*TwoLinears(), options); };
  EXPECT_THAT([&] { adapt({.targets = {"first", "econd"}}); }, throws("'econd'", "first, second"));
  EXPECT_THAT([&] { adapt({.rank = 0}); }, throws("rank"));
  EXPECT_THAT([&] { adapt({.alpha = 0}); }, throws("alpha"));
  EXPECT_THAT([&] { adapt({.dropout = 1}); }, throws("dropout"));
  EXPECT_THAT([] { add_lora(*torch::nn::LayerNorm(std::vector<int64_t>{3}), {}); }, throws("has none"));

  const Layer deferred = Layer::deferred("net", [] { return TwoLinears(); });
  EXPECT_THAT([&] { add_lora(deferred, {.targets = {"third"}}); }, throws("'third'", "first, second"));
  add_lora(deferred, {.targets = {"net.second"}, .dropout = 0.1});
  EXPECT_FALSE(deferred.is_built());
  EXPECT_THAT([&] { deferred({random({4, 7}, 2)}); }, throws("sample_keys"));
  EXPECT_THAT([&] { add_lora(deferred, {}); }, throws("already"));

  const Layer cast("net", TwoLinears());
  set_precision({cast}, {.compute_dtype = at::kBFloat16});
  EXPECT_THAT([&] { add_lora(cast, {}); }, throws("before other transformations"));
}

/// Stock modules with adapters that have dropout. The first two layers have nothing to train.
Layers adapted_mlps(const MlpStack& stack = MlpStack(5)) {
  const Layers layers = stack->as_layers();
  std::vector<std::string> targets = {"layers.2.down", "layers.3.up", "layers.4.up", "layers.4.down"};
  add_lora(layers, {.rank = 3, .targets = std::move(targets), .dropout = 0.3});
  fill_ups(parameters(layers));
  return layers;
}

Batch keyed_batch() {
  return {{random({12, 3, kFeatures}, 1)}, {random({12, 3, kFeatures}, 2)}, {{kSampleKeys, sample_keys(0, 0, 12)}}};
}

at::Tensor mean_square(const Tensors& outputs, const Tensors& targets) {
  return at::mse_loss(outputs[0].to(at::kFloat), targets[0]);
}

void backward_on(const Layers& layers, Batch batch) {
  mean_square(forward(layers, batch.inputs, batch.named), batch.targets).backward();
}

Parameters plain_gradients() {
  const ops::PlainScope plain;
  const Layers layers = adapted_mlps();
  backward_on(layers, keyed_batch());
  return parameters(layers);
}

TEST(LoraModules, EveryKindOfParallelismGivesThePlainGradients) {
  const Parameters reference = plain_gradients();
  for (const std::string kind : {"ddp", "fsdp", "tp", "recompute"}) {
    on_ranks(3, [&](const Group& world) {
      const Layers layers = adapted_mlps();
      std::optional<DataParallel<Layers>> replicas;
      if (kind == "tp") parallelize(layers, world, {{"layers.*.up", Colwise()}, {"layers.*.down", Rowwise()}});
      if (kind == "recompute") recompute(layers);
      if (kind == "ddp") replicas.emplace(layers, world);
      if (kind == "fsdp" || kind == "recompute") fully_shard(layers, world);
      backward_on(layers, kind == "tp" ? keyed_batch() : split_batch(keyed_batch(), 3)[world.rank()]);
      expect_gradients(parameters(layers), reference);
      if (kind == "ddp") return;

      EXPECT_THAT([&] { merge_lora(layers); }, throws("gather_model"));
      const Layers whole = adapted_mlps();
      gather_model(layers, whole, world);
      merge_lora(whole);
      EXPECT_TRUE(trainable(parameters(whole)).empty());
    });
  }
}

TEST(LoraModules, EveryScheduleGivesThePlainGradients) {
  const Parameters reference = plain_gradients();
  for (const std::string& name : schedule::names()) {
    SCOPED_TRACE(name);
    on_ranks(2, [&](const Group& world) {
      const int stages = schedule::generate(name, {.ranks = 2, .microbatches = 4}).stages();
      Pipeline pipeline(balance(adapted_mlps(), stages), name, 4, world, mean_square);
      pipeline.step(keyed_batch());
      expect_gradients(pipeline.parameters(), reference, world);
    });
  }
}

TEST(LoraModules, ATraceHasTheAdapters) {
  const auto adapted = [] {
    MlpStack stack(3);
    add_lora(*stack, {.rank = 3});
    fill_ups(parameters(*stack));
    return stack;
  };
  const Batch batch{keyed_batch().inputs, keyed_batch().targets};
  MlpStack reference = adapted();
  mean_square({reference->forward(batch.inputs[0])}, batch.targets).backward();
  on_ranks(2, [&](const Group& world) {
    Pipeline pipeline(trace(adapted(), batch.inputs, {"layers.1"}), "ZB-H1", 4, world, mean_square);
    pipeline.step(batch);
    expect_gradients(pipeline.parameters(), parameters(*reference), world);
  });
}

TEST(LoraModules, FrozenWeightsAreKeptInTheComputeDtypeAlone) {
  const Parameters reference = plain_gradients();
  for (const bool shards : {false, true}) {
    on_ranks(2, [&](const Group& world) {
      const Layers layers = adapted_mlps();
      shards ? (void)fully_shard(layers, world, {.compute_dtype = at::kBFloat16})
             : set_precision(layers, {.compute_dtype = at::kBFloat16});
      backward_on(layers, keyed_batch());
      for (const Parameter& parameter : parameters(layers)) {
        const bool trains = is_adapter(parameter.name());
        EXPECT_EQ(parameter.local().scalar_type(), trains ? at::kFloat : at::kBFloat16) << parameter.name();
        EXPECT_EQ(parameter.local().grad().defined(), trains) << parameter.name();
      }
      expect_gradients(parameters(layers), reference, 0.05);
    });
  }
}

}  // namespace
}  // namespace braid::test
