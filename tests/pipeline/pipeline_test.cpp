#include <braid/optim/clip.h>
#include <braid/pipeline/pipeline.h>
#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/simulator.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <gtest/gtest-spi.h>

namespace braid::test {
namespace {

constexpr int64_t kDim = MlpStackImpl::kDim;

at::Tensor mean_squared_error(const Tensors& outputs, const Tensors& targets) {
  return at::mse_loss(outputs[0], targets[0]);
}

Batch random_batch(int64_t samples, uint64_t seed, int64_t length = 3) {
  return {.inputs = {random({samples, length, kDim}, 2 * seed)},
          .targets = {random({samples, length, kDim}, (2 * seed) + 1)}};
}

Layer function(std::string name, Layer::Forward forward) {
  return Layer(std::move(name), {nullptr, std::move(forward)});
}

// One process, the whole batch.
at::Tensor plain_step(const Layers& layers, Batch batch, double scale = 1) {
  const at::Tensor loss = scale * mean_squared_error(forward(layers, batch.inputs, batch.named), batch.targets);
  loss.backward();
  return loss.detach();
}

using MakeLayers = std::function<Layers()>;
Layers four_mlps() { return MlpStack(4)->as_layers(); }

// A pipeline with a stage for each layer, beside the same model in one process.
struct Twins {
  Twins(const MakeLayers& make, std::string_view schedule, int microbatches, const Group& world)
      : group(world),
        reference(make()),
        pipeline(balance(make(), static_cast<int>(reference.size())), schedule, microbatches, world,
                 mean_squared_error) {}

  void step(const Batch& batch, const StepOptions& options = {}) {
    EXPECT_TRUE(close(pipeline.step(batch, options).loss, plain_step(reference, batch, options.loss_scale)));
    expect_same_gradients();
  }

  void expect_same_gradients() const { expect_gradients(pipeline.parameters(), parameters(reference), group); }

  void update() const {
    descend(pipeline.parameters());
    descend(parameters(reference));
  }

  Group group;
  Layers reference;
  Pipeline pipeline;
};

// Runs a model of four layers with whole and with split backward, and with neighbours on one rank and on two.
void in_several_layouts(const MakeLayers& make, int microbatches,
                        const std::function<void(Twins&, const Group&)>& body) {
  for (const auto& layout : {std::pair("1F1B", 4), {"ZB-H1", 4}, {"Interleaved1F1B", 2}, {"ZBVZeroBubble", 2}}) {
    SCOPED_TRACE(layout.first);
    on_ranks(layout.second, [&](const Group& world) {
      Twins twins(make, layout.first, microbatches, world);
      body(twins, world);
    });
  }
}

void expect_training_parity(const MakeLayers& make) {
  in_several_layouts(make, 4, [](Twins& twins, const Group& /*world*/) {
    for (int step = 0; step < 2; ++step) {
      twins.step(random_batch(8, step));
      twins.update();
    }
  });
}

TEST(Pipeline, EveryScheduleTakesAnyMicrobatchCount) {
  for (const Backend backend : {Backend::Shm, Backend::Gloo}) {
    on_ranks(
        3,
        [](const Group& world) {
          for (const std::string& name : schedule::names()) {
            const int stages = schedule::generate(name, {.ranks = 3}).stages();
            for (const int microbatches : {1, 2, 4, 7}) {
              SCOPED_TRACE(fmt::format("{} with {} microbatches", name, microbatches));
              Twins([&] { return MlpStack(stages)->as_layers(); }, name, microbatches, world).step(random_batch(7, 0));
            }
          }
        },
        backend);
  }
}

TEST(Pipeline, RunsAUsersScheduleWithItsOwnPlacement) {
  const schedule::Schedule uneven = schedule::parse_csv(
      "1F0,1F1,1I1,1I0,1W0,1W1\n"
      "0F0,0F1,2F0,3F0,2F1,3F1,3B1,2B1,3B0,2B0,0B1,0B0\n",
      "test");
  on_ranks(2, [&](const Group& world) {
    Pipeline pipeline(balance(four_mlps(), 4), uneven, world, mean_squared_error);
    EXPECT_EQ(pipeline.layers().size(), world.rank() == 0 ? 1 : 3);
    const Layers reference = four_mlps();
    EXPECT_TRUE(close(pipeline.step(random_batch(4, 0)).loss, plain_step(reference, random_batch(4, 0))));
    expect_gradients(pipeline.parameters(), parameters(reference), world);
  });
}

TEST(Pipeline, RunsAScheduleWhoseRanksEachSendBeforeTheyReceive) {
  const schedule::Schedule crossing = schedule::parse_csv(
      "0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
      "1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1\n",
      "test");
  on_ranks(2, [&](const Group& world) {
    Pipeline pipeline(balance(four_mlps(), 2), crossing, world, mean_squared_error);
    const Layers reference = four_mlps();
    EXPECT_TRUE(close(pipeline.step(random_batch(4, 0)).loss, plain_step(reference, random_batch(4, 0))));
    expect_gradients(pipeline.parameters(), parameters(reference), world);
  });
}

TEST(Parity, FailsIfNoStageHasAParameter) {
  on_ranks(2, [](const Group& world) {
    const Parameters reference = parameters(four_mlps());
    Parameters own = Pipeline(balance(four_mlps(), 2), "1F1B", 1, world, mean_squared_error).parameters();
    expect_values(own, reference, world);
    EXPECT_NONFATAL_FAILURE(expect_values(own, reference), "no rank has");
    if (world.rank() == 1) own.pop_back();
    EXPECT_NONFATAL_FAILURE(expect_gradients(own, reference, world), "no rank has " + reference.back().name());
  });
}

TEST(Pipeline, ShapesChangeBetweenMicrobatchesAndSteps) {
  in_several_layouts(four_mlps, 3, [](Twins& twins, const Group& /*world*/) {
    for (int step = 0; step < 3; ++step) {
      twins.step(random_batch(8, step, /*length=*/1 + (4 * step)));
      twins.update();
    }
  });
}

TEST(Pipeline, StepsAccumulateAndEachIsScaledOnce) {
  in_several_layouts(four_mlps, 2, [](Twins& twins, const Group& /*world*/) {
    for (int step = 0; step < 3; ++step) twins.step(random_batch(4, step), {.loss_scale = 1.0 / (step + 2)});
  });
}

TEST(Pipeline, ARankNeedsOnlyTheDataOfItsStages) {
  on_ranks(4, [](const Group& world) {
    Twins twins(four_mlps, "1F1B", 3, world);
    const Batch batch = random_batch(8, 0);
    const Batch own = {.inputs = world.rank() == 0 ? batch.inputs : Tensors(),
                       .targets = world.rank() == 3 ? batch.targets : Tensors()};
    EXPECT_TRUE(close(twins.pipeline.step(own).loss, plain_step(twins.reference, batch)));
    twins.expect_same_gradients();
  });
}

TEST(Pipeline, AStageMayIgnoreAnInputOnSomeMicrobatches) {
  const auto make = [] {
    Layers layers = four_mlps();
    layers[0] = function("pass", [](Tensors x) { return x; });
    layers[1].wrap(
        [](const auto& mlp) { return [mlp](Tensors x) { return Tensors{x[0], mlp(x)[0], mlp(x)[0].exp()}; }; });
    layers[2].wrap([](const auto& mlp) { return [mlp](Tensors x) { return mlp({x[0].size(1) == 1 ? x[0] : x[1]}); }; });
    return layers;
  };
  in_several_layouts(make, 2, [](Twins& twins, const Group& /*world*/) {
    for (const int64_t second_length : {1, 2}) {
      const std::vector<Batch> microbatches = {random_batch(2, 0, 1), random_batch(2, 1, second_length)};
      twins.pipeline.step_microbatches(microbatches, {.loss = StepOptions::Loss::Sum});
      for (const Batch& microbatch : microbatches) plain_step(twins.reference, microbatch);
      twins.expect_same_gradients();
      twins.update();
    }
  });
}

TEST(Pipeline, AnyTensorCrossesIntact) {
  const auto oddities = [] {
    Tensors all = {at::arange(5),
                   at::arange(6) > 2,
                   at::scalar_tensor(2.5, at::kDouble),
                   at::empty({0, 3}),
                   random({3, 4}, 0).t(),
                   at::ones({1}, at::kBFloat16).expand({4}),
                   at::ones({2}, at::kComplexFloat),
                   at::Tensor()};
    all.resize(40, at::ones({1, 2, 1}, at::kChar));  // More than the first block of a header describes.
    return all;
  };
  expect_training_parity([&] {
    Layers layers = four_mlps();
    layers[0].wrap([&](const auto& mlp) {
      return [=](const Tensors& x) {
        Tensors outputs = oddities();
        outputs.push_back(mlp(x)[0].transpose(0, 2));
        return outputs;
      };
    });
    layers[1].wrap([&](const auto& mlp) {
      return [=](const Tensors& x) {
        const Tensors sent = oddities();
        for (size_t i = 0; i < sent.size(); ++i) {
          EXPECT_TRUE(sent[i].defined() ? x[i].dtype() == sent[i].dtype() && x[i].equal(sent[i]) : !x[i].defined())
              << i;
        }
        return mlp({x.back().transpose(0, 2)});
      };
    });
    return layers;
  });
}

TEST(Pipeline, SkipsAndSideInputsReachAnyStage) {
  const auto make = [] {
    Layers layers = four_mlps();
    layers[0].write("skip").wrap([](const auto& mlp) { return [mlp](Tensors x) { return Tensors{x[0], mlp(x)[0]}; }; });
    layers[2].read("skip").read("mask").wrap(
        [](const auto& mlp) { return [mlp](Tensors x) { return mlp({x[0] + (x[1] * x[2])}); }; });
    layers[3].read("skip").read("gain").wrap(
        [](const auto& mlp) { return [mlp](Tensors x) { return mlp({x[0] - (x[1] * x[2])}); }; });
    return layers;
  };
  in_several_layouts(make, 3, [](Twins& twins, const Group& /*world*/) {
    Batch batch = random_batch(5, 0);
    batch.named = {{"mask", random({5, 3, 1}, 8) > 0}, {"gain", random({kDim}, 9)}};
    twins.step(batch, {.split = {.named = {{"gain", kReplicate}}}});
  });
}

TEST(Pipeline, AStageMayBeFrozenOrHaveNoParameters) {
  for (const int frozen : {0, 1, 3}) {
    expect_training_parity([frozen] {
      Layers layers = four_mlps();
      for (const Parameter& parameter : layers[frozen].parameters()) parameter.tensor().requires_grad_(false);
      layers[2] = function("in_place", [](Tensors x) { return Tensors{x[0].relu_()}; });
      return layers;
    });
  }
}

TEST(Pipeline, AStageSendsTheGradientOfWhatItWasHanded) {
  expect_training_parity([] {
    Layers layers = four_mlps();
    layers[1] = function("first", [](Tensors x) { return x; });
    layers[2] = function("second", [](Tensors x) { return Tensors{x[0].view_as(x[0])}; });
    return layers;
  });
}

Layers tied_ends() {
  const MlpStack stack(3);
  Layers layers = stack->as_layers();
  layers.emplace_back("again", stack->layers->ptr<MlpImpl>(0));
  return layers;
}

TEST(Pipeline, ATiedWeightGetsBothGradientsAndCountsOnceInTheNorm) {
  in_several_layouts(tied_ends, 2, [](Twins& twins, const Group& world) {
    for (int update = 0; update < 2; ++update) {
      twins.step(random_batch(4, 0));
      twins.step(random_batch(4, 1));
      const double norm = torch::nn::utils::clip_grad_norm_(local_tensors(parameters(twins.reference)), 0.5);
      ASSERT_GT(norm, 0.5);
      EXPECT_NEAR(clip_gradient_norm(twins.pipeline.parameters(), 0.5, world), norm, 1e-5 * norm);
      twins.expect_same_gradients();
      twins.update();
    }
  });
}

TEST(Pipeline, EvaluationMayComeAtAnyTime) {
  in_several_layouts(tied_ends, 3, [](Twins& twins, const Group& /*world*/) {
    const bool has_last_stage = twins.pipeline.layers().back().name() == "again";
    for (int step = 0; step < 3; ++step) {
      const Batch batch = random_batch(5, 10 + step);
      const StepResult result = twins.pipeline.evaluate(batch, {.keep_outputs = true});
      const Tensors expected = forward(twins.reference, batch.inputs);
      EXPECT_TRUE(close(result.loss, mean_squared_error(expected, batch.targets)));
      ASSERT_EQ(result.outputs.size(), has_last_stage ? 1 : 0);
      if (has_last_stage) {
        EXPECT_TRUE(close(result.outputs[0], expected[0]));
        EXPECT_TRUE(close(result.losses[2], at::mse_loss(expected[0][4], batch.targets[0][4])));
      }
      twins.step(random_batch(5, step));
    }
  });
}

TEST(Pipeline, RunsForwardOnlyWithoutALoss) {
  on_ranks(2, [](const Group& world) {
    Pipeline pipeline(balance(four_mlps(), 2), "GPipe", 2, world);
    const Tensors inputs = random_batch(4, 0).inputs;
    const StepResult result = pipeline.evaluate(
        {inputs}, {.keep_outputs = true, .merge = {[](const Tensors& parts) { return at::cat(parts).sum(0); }}});
    EXPECT_FALSE(result.loss.defined());
    if (world.rank() == 1) {
      EXPECT_TRUE(close(result.outputs[0], forward(four_mlps(), inputs)[0].sum(0)));
    }
  });
}

TEST(Pipeline, LiveActivationsKeepToTheSimulatorsBound) {
  for (const std::string& name : schedule::names()) {
    const schedule::Schedule plan = schedule::generate(name, {.ranks = 3, .microbatches = 24});
    on_ranks(3, [&](const Group& world) {
      // Backward needs a stage's input until its weight gradient is done. Outputs must not be kept at all.
      std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
      std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> outputs;
      const auto live = [](const auto& storages) {
        return std::ranges::count(storages, false, [](auto& s) { return s.expired(); });
      };
      int64_t peak = 0;
      const Layers layers = MlpStack(plan.stages())->as_layers();
      for (Layer layer : layers) {
        layer.wrap([&](const auto& mlp) {
          return [&, mlp](const Tensors& x) {
            const at::Tensor kept = x[0] + 1;
            activations.push_back(kept.storage().getWeakStorageImpl());
            peak = std::max(peak, live(activations));
            return mlp({kept});
          };
        });
      }
      Pipeline(balance(layers, plan.stages()), plan, world, [&](const Tensors& output, const Tensors& /*targets*/) {
        EXPECT_EQ(live(outputs), 0);
        outputs.push_back(output[0].storage().getWeakStorageImpl());
        return output[0].mean();
      }).step(random_batch(24, 0));
      EXPECT_EQ(peak, schedule::simulate(plan).ranks[world.rank()].peak_activations) << name;
      EXPECT_EQ(live(activations), 0);
    });
  }
}

TEST(Pipeline, EachRankBuildsOnlyItsLayersAndTheyEqualOneProcesss) {
  const auto make = [](int& built) {
    Layers layers;
    for (int i = 0; i < 4; ++i) {
      layers.push_back(Layer::deferred(fmt::format("layers.{}", i), [&built] {
        ++built;
        return Mlp(kDim, 5);
      }));
    }
    return layers;
  };
  int built_alone = 0;
  const Parameters reference = parameters(make(built_alone));
  EXPECT_FALSE(reference[2].tensor().equal(reference[8].tensor()));
  on_ranks(4, [&](const Group& world) {
    int built = 0;
    Pipeline pipeline(balance(make(built), 4), "GPipe", 1, world, mean_squared_error);
    pipeline.step(random_batch(1, 0));
    EXPECT_EQ(built, 1);
    expect_values(pipeline.parameters(), reference, world, 0);
  });
}

TEST(Pipeline, RunningStatisticsSeeEachMicrobatchOnce) {
  const auto make = [] {
    Layers layers = four_mlps();
    layers[1] = Layer("norm", torch::nn::BatchNorm1d(3));
    return layers;
  };
  in_several_layouts(make, 2, [](Twins& twins, const Group& /*world*/) {
    twins.pipeline.step(random_batch(4, 0));
    for (const Batch& microbatch : split_batch(random_batch(4, 0), 2)) plain_step(twins.reference, microbatch, 0.5);
    twins.expect_same_gradients();
    for (const Layer& layer : twins.pipeline.layers()) {
      for (const auto& buffer : layer.module().named_buffers()) {
        EXPECT_TRUE(close(buffer.value(), twins.reference[1].module().named_buffers()[buffer.key()]));
      }
    }
  });
}

TEST(Pipeline, RefusesMisuse) {
  const Stages whole = {four_mlps()};
  const Batch batch = random_batch(4, 0);
  Pipeline pipeline(whole, "GPipe", 2, Group(), mean_squared_error);
  EXPECT_THAT([&] { pipeline.step_microbatches({batch}); }, throws("has 2 microbatches, but was given 1"));
  EXPECT_THAT([&] { pipeline.step({batch.inputs, batch.targets, {{"mask", at::ones({4})}}}); },
              throws("no layer reads", "'mask'"));
  EXPECT_THAT([&] { pipeline.step(batch, {.merge = {concatenate(0)}}); }, throws("keep_outputs"));
  EXPECT_THAT([&] { Pipeline(whole, "GPipe", 2, Group()).step(batch); }, throws("needs a loss function"));
  EXPECT_THAT([&] { Pipeline(whole, "GPipe", 2, Group(), [](auto& x, auto&) { return x[0]; }).step(batch); },
              throws("one number", "[2, 3, 10]"));
  EXPECT_THAT([&] { Pipeline(whole, schedule::generate("GPipe", {.ranks = 2}), Group()); }, throws("for 2 ranks"));
  EXPECT_THAT([&] { Pipeline({{whole[0][0], whole[0][0]}}, "GPipe", 1, Group()); },
              throws("two layers are named 'layers.0'"));
}

}  // namespace
}  // namespace braid::test
