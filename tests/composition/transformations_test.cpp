// Transformations build no layer, and compose in every order that the manual allows.

#include <braid/braid.h>

#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

namespace braid::test {
namespace {

TEST(Transformations, BuildNoLayerAndShardEachAsItIsBuilt) {
  on_ranks(2, [](const Group& world) {
    Layers layers;
    for (int i = 0; i < 3; ++i) {
      layers.push_back(Layer::deferred(fmt::format("layers.{}", i), [&layers, i] {
        for (int earlier = 0; earlier < i; ++earlier) {
          const Parameter& weight = layers[earlier].parameters()[0];
          EXPECT_EQ(2 * weight.local().numel(), weight.tensor().numel());
        }
        return product_with(random({kWidth, kWidth}, i));
      }));
    }
    recompute(layers);
    to_device(layers, at::kCPU);
    set_precision(layers, {.compute_dtype = at::kBFloat16});
    const FullyShardedLayers model = fully_shard(layers, world);
    EXPECT_TRUE(std::ranges::none_of(layers, &Layer::is_built));
    EXPECT_EQ(model.parameters().size(), 3);
  });
}

TEST(Transformations, DataParallelTakesInDeferredLayersAsForwardBuildsThem) {
  on_ranks(2, [](const Group& world) {
    const Layers layers = tied_model(2, /*deferred=*/true);
    const DataParallel model(layers, world);
    EXPECT_TRUE(std::ranges::none_of(layers, &Layer::is_built));
    loss_of(layers, part_of(random_batch(0), world)).backward();
    const Layers reference = tied_model(2);
    loss_of(reference, random_batch(0)).backward();
    expect_gradients(model.parameters(), parameters(reference));
  });
}

TEST(Transformations, OneMayAddAParameterThatLaterOnesDistribute) {
  const auto with_gain = [](bool deferred) {
    Layers layers = tied_model(1, deferred);
    layers[1].when_built([](Layer& layer) {
      for (const Parameter& parameter : layer.parameters()) parameter.tensor().requires_grad_(false);
      const at::Tensor gain = layer.module().register_parameter("gain", at::ones({kWidth}));
      layer.wrap([gain](const Layer::Forward& inner) {
        return [=](Tensors x) { return Tensors{inner(std::move(x))[0] * gain}; };
      });
    });
    return layers;
  };
  on_ranks(2, [&](const Group& world) {
    const Layers layers = with_gain(true);
    fully_shard(layers, world);
    loss_of(layers, part_of(random_batch(0), world)).backward();
    const Layers reference = with_gain(false);
    loss_of(reference, random_batch(0)).backward();
    EXPECT_EQ(layers[1].parameters()[0].name(), "layers.0.gain");
    expect_gradients(parameters(layers), parameters(reference));
  });
}

TEST(Transformations, JoinKeepsTensorParallelReplicasEqual) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const Layers layers = MlpStack(2)->as_layers();
    parallelize(layers, mesh["tp"], mlp_plan());
    DataParallel model(layers, mesh["dp"]);
    const auto update = [&] { descend(model.parameters()); };
    model.join(
        [&] {
          for (int step = 0; step < 1 + (2 * mesh["dp"].rank()); ++step) {
            const Batch batch = part_of(random_batch(step), mesh["dp"]);
            squared_error(model(batch.inputs), batch.targets).backward();
            update();
          }
        },
        update);

    const Layers reference = MlpStack(2)->as_layers();
    for (int step = 0; step < 3; ++step) {
      loss_of(reference, step == 0 ? random_batch(0) : split_batch(random_batch(step), 2)[1]).backward();
      descend(parameters(reference));
    }
    expect_values(model.parameters(), parameters(reference));
  });
}

TEST(Transformations, ANamedInputGetsItsWholeGradientUnderTensorParallelism) {
  const auto gradient_of_prompt = [](const Group& group) {
    Layers layers = MlpStack(3)->as_layers();
    for (const int i : {1, 2}) {
      layers[i].read("prompt").wrap(
          [](const Layer::Forward& mlp) { return [mlp](Tensors x) { return mlp({x[0] + x[1]}); }; });
    }
    if (group.size() > 1) parallelize(layers, group, mlp_plan());
    const at::Tensor leaf = random({kWidth}, 1).requires_grad_();
    const at::Tensor prompt = leaf.tanh();
    (forward(layers, random_batch(0).inputs, {{"prompt", prompt}})[0].square().mean() + prompt.sum()).backward();
    return leaf.grad();
  };
  on_ranks(3, [&](const Group& world) { EXPECT_TRUE(close(gradient_of_prompt(world), gradient_of_prompt(Group()))); });
}

TEST(Transformations, NestedRecomputationStaysInsideTheTensorParallelModel) {
  const auto run = [](const Group& group, int recomputations) {
    const Layer::Body product = product_with(random({kWidth, kWidth}, 0));
    const Layer inner("inner",
                      {product.module, [product, group](const Tensors& x) {
                         const at::Tensor shard = redistribute(x[0], kReplicated, sharded(0), group);
                         return Tensors{redistribute(product.forward({shard})[0], sharded(0), kReplicated, group)};
                       }});
    const Layers layers = {Layer("first", product_with(random({kWidth, kWidth}, 1))),
                           Layer("outer", {product.module, inner})};
    if (recomputations > 0) recompute(inner);
    if (group.size() > 1) parallelize(layers, group, {});
    if (recomputations > 1) recompute(layers);
    loss_of(layers, random_batch(0)).backward();
    return parameters(layers);
  };
  on_ranks(2, [&](const Group& world) {
    for (const int recomputations : {1, 2}) expect_gradients(run(world, recomputations), run(Group(), 0));
  });
}

struct GatedImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& value, const at::Tensor& gate) const { return value.cumsum(0) * gate.sigmoid(); }
};
TORCH_MODULE(Gated);

/// A style of the user's own: runs a module of two inputs on a run of their columns.
struct ByColumns {
  void apply(const StyleSite& site) const {
    site.wrap([group = site.group](const Hookable::Forward& inner, Tensors inputs) {
      for (at::Tensor& input : inputs) input = redistribute(input, kReplicated, sharded(1), group);
      EXPECT_LT(inputs[1].size(1), kWidth);
      return Tensors{redistribute(inner(inputs)[0], sharded(1), kReplicated, group)};
    });
  }
};

TEST(Transformations, AStyleOfYourOwnHooksSeveralTensors) {
  const auto run = [](const Group& group) {
    const Layer::Body product = product_with(random({kWidth, kWidth}, 0));
    Hooked<Gated> gated = product.module->register_module("gated", Hooked<Gated>());
    const Layer layer(
        "", {product.module, [=](const Tensors& x) mutable { return Tensors{gated(product.forward(x)[0], x[0])}; }});
    if (group.size() > 1) parallelize(layer, group, {{"gated", ByColumns()}});
    loss_of({layer}, random_batch(0)).backward();
    return layer.parameters();
  };
  on_ranks(3, [&](const Group& world) { expect_gradients(run(world), run(Group())); });
}

TEST(Transformations, RanksThatRunDifferentTensorParallelModulesAreToldBoth) {
  const auto run = [](const Group& world) {
    const Layers layers = MlpStack(2)->as_layers();
    parallelize(layers, world, mlp_plan());
    layers[world.rank()](random_batch(0).inputs);
  };
  EXPECT_THAT([&] { on_ranks(2, run); }, throws<Error>("layers.0.down", "layers.1.down"));
}

TEST(Transformations, AForwardRemembersTheLengthOfAShardedSequence) {
  on_ranks(2, [](const Group& world) {
    int64_t dropped = 0;
    const Layer layer("",
                      {nullptr, [&](const Tensors& x) {
                         const at::Tensor shard = redistribute(x[0], kReplicated, sharded_sequence(0), world);
                         return Tensors{redistribute(shard.slice(0, dropped), sharded_sequence(0), kReplicated, world)};
                       }});
    for (const int64_t length : {5, 1, 8}) EXPECT_TRUE(layer({random({length}, 0)})[0].equal(random({length}, 0)));
    dropped = 1;  // An exchange of lengths would find 2 + 1, and gather those.
    EXPECT_THAT([&] { layer({random({5}, 0)}); }, throws("sharded_sequence of 5", "use sharded(0)"));
  });
}

}  // namespace
}  // namespace braid::test
