// Names, ties and placements belong to whoever made them.

#include <braid/braid.h>

#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/temp_folder.h"

namespace braid::test {
namespace {

TEST(Ownership, ASecondPipelineLeavesATiedGradientAsItIs) {
  on_ranks(2, [](const Group& world) {
    const Layers reference = tied_model(2);
    loss_of(reference, random_batch(0)).backward();
    const Stages stages = split(tied_model(2), {"layers.1"});
    Pipeline first(stages, "1F1B", 2, world, squared_error);
    Pipeline second(stages, "GPipe", 4, world, squared_error);
    for (Pipeline* pipeline : {&first, &second, &first}) {
      pipeline->step(random_batch(0));
      expect_gradients(pipeline->parameters(), parameters(reference), world);
      zero_gradients(pipeline->parameters());
    }
  });
}

TEST(Ownership, AskingForParametersNamesAndTiesNothing) {
  on_ranks(2, [](const Group& world) {
    const auto make = [](bool asks) {
      Layers layers;
      for (const char* name : {"a", "b"}) {
        const torch::nn::Linear linear(kWidth, kWidth);
        randomize(*linear, layers.size());
        if (asks) {
          EXPECT_EQ(parameters(*linear)[0].name(), "weight");
          EXPECT_EQ(Layer("other", linear).parameters()[0].name(), "other.weight");
        }
        layers.emplace_back(name, linear);
      }
      return layers;
    };
    const Layers reference = make(false);
    loss_of(reference, random_batch(0)).backward();
    Pipeline pipeline(split(make(true), {"b"}), "1F1B", 2, world, squared_error);
    pipeline.step(random_batch(0));
    expect_gradients(pipeline.parameters(), parameters(reference), world);
  });
}

TEST(Ownership, ATensorThatTwoDeferredLayersCaptureIsTied) {
  on_ranks(3, [](const Group& world) {
    const Layers reference = tied_model(2);
    loss_of(reference, random_batch(0)).backward();
    const Layers layers = tied_model(2, /*deferred=*/true);
    Pipeline pipeline(split(layers, {"layers.0", "last"}), "1F1B", 2, world, squared_error);
    EXPECT_EQ(pipeline.parameters()[0].name(), world.rank() == 1 ? "layers.0.norm.weight" : "first.weight");
    pipeline.step(random_batch(0));
    expect_gradients(pipeline.parameters(), parameters(reference), world);
    EXPECT_EQ(layers[1].is_built(), world.rank() == 1);
  });
}

TEST(Ownership, ADeferredLayerAndABuiltOneMayShareATensor) {
  on_ranks(2, [](const Group& world) {
    const Layers reference = tied_model(0);
    loss_of(reference, random_batch(0)).backward();
    for (const int built : {0, 1}) {
      const at::Tensor tied = 0.4 * random({kWidth, kWidth}, 99);
      Stages stages;
      for (const int i : {0, 1}) {
        const std::string& name = reference[i].name();
        stages.push_back({i == built ? Layer(name, product_with(tied))
                                     : Layer::deferred(name, [tied] { return product_with(tied); })});
      }
      Pipeline pipeline(stages, "1F1B", 2, world, squared_error);
      pipeline.step(random_batch(0));
      expect_gradients(pipeline.parameters(), parameters(reference), world);
    }
  });
}

TEST(Ownership, APipelineThatOnlyEvaluatesTakesNoWeightsFromTheOneThatTrains) {
  const TempFolder folder;
  save_checkpoint(State().add(*MlpStack(3, /*seed=*/1)), folder / "first");
  on_ranks(2, [&](const Group& world) {
    MlpStack net(3);
    const Layers layers = net->as_layers();
    Pipeline training(split(layers, {"layers.2"}), "1F1B", 2, world, squared_error);
    Pipeline evaluation(split(layers, {"layers.1"}), "GPipe", 2, world, squared_error);
    const Batch batch = random_batch(0);
    EXPECT_TRUE(close(evaluation.evaluate(batch).loss, torch::mse_loss(net(batch.inputs[0]), batch.targets[0])));

    load_checkpoint(State().add(layers), folder / "first", world);
    const Layers reference = MlpStack(3, /*seed=*/1)->as_layers();
    for (int step = 0; step < 2; ++step) {
      training.step(batch);
      loss_of(reference, batch).backward();
      EXPECT_TRUE(close(evaluation.evaluate(batch).loss, loss_of(reference, batch)));
      descend(training.parameters());
      descend(parameters(reference));
    }
    save_checkpoint(State().add(training.layers()), folder / "second", world);
    const MlpStack loaded(3);
    load_checkpoint(State().add(*loaded), folder / "second");
    expect_values(parameters(*loaded), parameters(reference));

    evaluation.step(batch);
    EXPECT_THAT([&] { save_checkpoint(State().add(training.layers()), folder / "third", world); },
                throws("'layers.1.", "no rank's state has it"));
  });
}

TEST(Ownership, NamesThatAreEqualByChanceTieNothing) {
  on_ranks(2, [](const Group& world) {
    const auto outer = std::make_shared<torch::nn::Module>();
    const Layer::Body inner = product_with(random({kWidth, kWidth}, 0));
    outer->register_module("b", inner.module);
    const Layers layers = {Layer("a", {outer, inner.forward}), Layer("a.b", product_with(random({kWidth, kWidth}, 1)))};
    Pipeline pipeline(split(layers, {"a.b"}), "1F1B", 2, world, squared_error);
    EXPECT_THAT([&] { pipeline.step(random_batch(0)); }, throws("two parameters are named 'a.b.weight'", "rename"));
  });
}

TEST(Ownership, ANormCountsOnlyTheReplicasOfItsOwnGroup) {
  on_ranks(2, [](const Group& world) {
    MlpStack net(1);
    const auto own_norm = [&] {
      Tensors gradients;
      for (const at::Tensor& parameter : net->parameters()) gradients.push_back(parameter.grad().flatten());
      return at::cat(gradients).norm().item<double>();
    };
    {
      DataParallel model(net, world);
      model(random({4, kWidth}, world.rank())).square().mean().backward();
      for (const Group& group : {world, Group()}) EXPECT_NEAR(gradient_norm(parameters(*net), group), own_norm(), 1e-5);
    }
    EXPECT_TRUE(parameters(*net)[0].placements().empty());
    net(random({4, kWidth}, world.rank())).square().mean().backward();
    EXPECT_NEAR(gradient_norm(parameters(*net), Group()), own_norm(), 1e-5);

    const Parameters shards = fully_shard(MlpStack(1)->as_layers(), world).parameters();
    EXPECT_THAT([&] { gradient_norm(shards, Group()); }, throws("is sharded over group 'world'", "group of all ranks"));
  });
}

TEST(Ownership, GatherModelFillsAPlainModuleFromThreeAxes) {
  on_ranks(8, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}, {"tp", 2}});
    const MlpStack net(2);
    const Layers layers = net->as_layers();
    parallelize(layers, mesh["tp"], mlp_plan());
    Pipeline pipeline(split(layers, {"layers.1"}), "1F1B", 2, mesh["pp"], squared_error);
    fully_shard(pipeline.layers(), mesh["dp"]);
    pipeline.step(part_of(random_batch(0), mesh["dp"]));
    descend(pipeline.parameters());
    const Layers reference = MlpStack(2)->as_layers();
    loss_of(reference, random_batch(0)).backward();
    descend(parameters(reference));

    const MlpStack everywhere(2, /*seed=*/1);
    gather_model(net, everywhere, world);
    expect_values(parameters(*everywhere), parameters(reference));
    const MlpStack on_one(2, /*seed=*/1);
    gather_model(layers, world.rank() == 5 ? ModelRef(on_one) : ModelRef(), world, 5);
    if (world.rank() == 5) expect_values(parameters(*on_one), parameters(reference));

    EXPECT_THAT([&] { gather_model(net, MlpStack(1), world, 0); }, throws("the plain model has no 'layers.1."));
    EXPECT_THAT([&] { gather_model(net, MlpStack(3), world); }, throws("no rank holds", "layers.2."));
    EXPECT_THAT([&] { gather_model(pipeline.layers(), on_one, mesh["dp"]); }, throws("group of all ranks"));
  });
}

}  // namespace
}  // namespace braid::test
