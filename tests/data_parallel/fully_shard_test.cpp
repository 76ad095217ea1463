#include "tests/data_parallel/fully_shard_fixture.h"
#include "tests/helpers/errors.h"

#include <random>

namespace braid::test {
namespace {

// A model as users write them: blocks that are called through their layers, and a weight of its own.
struct Outer : torch::nn::Module {
  Outer() : stack(register_module("stack", MlpStack(kDepth))), head(register_parameter("head", square_weight(9))) {}
  at::Tensor forward(const at::Tensor& x) const { return project(braid::forward(blocks, {x})[0], {head}); }

  MlpStack stack;
  Layers blocks = stack->as_layers();
  at::Tensor head;
};

TEST(FullyShard, NestedUnitsAreSetOneByOneOrTogether) {
  on_mesh(2, 2, [](const Group& world, const DataAxes& axes) {
    const Layer plain("", std::make_shared<Outer>());
    const auto outer = std::make_shared<Outer>();
    fully_shard(outer->blocks, axes);
    const Layer root("", outer);
    const auto sharded = fully_shard(root, axes);

    const auto microbatch = [&](int number) {
      const CommCounter counter;
      for (const Layer& model : {plain, root}) loss_of({model}, batch_of(world, number)).backward();
      return counts_of(counter);
    };
    EXPECT_EQ(microbatch(0), (Counts{8, 4, 4}));
    sharded.set_requires_all_reduce(false, /*recurse=*/false);
    sharded.set_reshard_after_forward(false, /*recurse=*/false);
    EXPECT_EQ(microbatch(1), (Counts{7, 4, 3}));
    sharded["layers.1"].set_requires_gradient_sync(false);
    EXPECT_EQ(microbatch(2), (Counts{7, 3, 2}));
    sharded.set_requires_gradient_sync(false);
    sharded.set_reshard_after_forward(false);
    EXPECT_EQ(microbatch(3), (Counts{4, 0, 0}));
    sharded.set_accumulation(kReduced);
    EXPECT_EQ(microbatch(4), (Counts{4, 4, 4}));

    reduce_by_hand(plain.parameters(), world);
    expect_gradients(sharded.parameters(), plain.parameters());
  });
}

TEST(FullyShard, AUnitCalledTwiceIsReducedOnce) {
  on_mesh(2, 2, [](const Group& world, const DataAxes& axes) {
    for (const bool reshard : {true, false}) {
      const Twins twins(mlp_layers, world, axes, {.reshard_after_forward = reshard});
      // A graph that lives on, but takes no part in the backward.
      const at::Tensor bystander = loss_of(twins.layers, batch_of(world));
      {
        const CommCounter counter;
        twins.backward([&](const Layers& l) { return loss_of({l[0], l[1], l[0], l[2]}, batch_of(world)); });
        EXPECT_EQ(counts_of(counter), (Counts{reshard ? 8 : 0, 3, 3}));
      }
      twins.expect_parity_and_step();
    }
  });
}

TEST(FullyShard, TiedWeightsStayOneParameter) {
  on_mesh(2, 2, [](const Group& world, const DataAxes& axes) {
    const auto build = [] {
      const at::Tensor tied = square_weight(1);
      const auto head = [](const at::Tensor& x, const Tensors& w) { return x.matmul(w[0]) + w[1]; };
      return Layers{layer_of("in", {tied}, project), mlp_layers()[0], layer_of("out", {tied, random({10}, 2)}, head)};
    };
    for (const bool reshard : {true, false}) {
      const Twins twins(build, world, axes, {.reshard_after_forward = reshard, .overlap = !reshard});
      EXPECT_EQ(twins.sharded.parameters().size(), 8);
      for (int step = 0; step < 2; ++step) {
        {
          const CommCounter counter;
          twins.backward(step);
          EXPECT_EQ(counts_of(counter), (Counts{reshard ? 8 : 3, 3, 3}));
        }
        twins.expect_parity_and_step();
      }
    }
  });
}

TEST(FullyShard, FrozenParametersGetNoGradientAndCostNoReduction) {
  on_mesh(2, 2, [](const Group& world, const DataAxes& axes) {
    const auto build = [] {
      const Layers layers = mlp_layers();
      for (const Parameter& parameter : layers[1].parameters()) parameter.tensor().requires_grad_(false);
      layers[2].parameters()[2].tensor().requires_grad_(false);
      return layers;
    };
    const Twins twins(build, world, axes, {.overlap = true});
    const auto step = [&] {
      auto counter = std::make_optional<CommCounter>();
      twins.backward();
      const Counts counts = counts_of(*counter);
      counter.reset();
      twins.expect_parity_and_step();
      return counts;
    };
    EXPECT_EQ(step(), (Counts{6, 2, 2}));
    for (const Layers& model : {twins.plain, twins.layers}) {
      for (const Parameter& parameter : model[0].parameters()) parameter.tensor().requires_grad_(false);
      model[1].parameters()[0].local().requires_grad_(true);
    }
    EXPECT_EQ(step(), (Counts{5, 2, 2}));
  });
}

TEST(FullyShard, OverlapGathersOneUnitAhead) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    for (const bool overlap : {true, false}) {
      std::optional<CommCounter> counter;
      std::vector<int64_t> gathers;
      const auto note = [&] { gathers.push_back(counter->count("shard", Operation::AllGather)); };
      const auto noting = [&](const at::Tensor& x, const Tensors& w) {
        note();
        const at::Tensor y = project(x, w);
        y.register_hook([&](const at::Tensor&) { note(); });
        return y;
      };
      Layers layers;
      for (const char* name : {"a", "b", "c"}) layers.push_back(layer_of(name, {square_weight(1)}, noting));
      fully_shard(layers, axes, {.overlap = overlap});
      counter.emplace();
      loss_of(layers, batch_of(world)).backward();
      EXPECT_EQ(gathers, (overlap ? std::vector<int64_t>{2, 3, 3, 5, 6, 6} : std::vector<int64_t>{1, 2, 3, 4, 5, 6}));
    }
  });
}

TEST(FullyShard, AnyShapesShardIntoBoxesThatTileTheParameter) {
  std::mt19937 generator(7);
  const auto draw = [&generator](int low, int high) { return std::uniform_int_distribution(low, high)(generator); };
  for (int trial = 0; trial < 16; ++trial) {
    std::vector<std::vector<int64_t>> shapes = {{}, {5, 2}, {1, 3}};
    for (int i = 0; i < 4; ++i)
      std::generate_n(std::back_inserter(shapes.emplace_back()), draw(0, 3), [&] { return draw(0, 7); });
    const std::vector<Accumulation> modes = {Accumulation(draw(0, 2)), Accumulation(draw(0, 2)), kReduced};
    const ShardOptions options{.reshard_after_forward = draw(0, 1) == 1, .overlap = draw(0, 1) == 1};

    on_mesh(draw(1, 2), 1 + (trial % 4), [&](const Group& world, const DataAxes& axes) {
      SCOPED_TRACE(fmt::format("trial {}, shapes {}", trial, shapes));
      const auto build = [&] {
        const auto mix = [](const at::Tensor& x, const Tensors& w) {
          return x + (x.mean() * w[0]).sin().sum().tanh() + w[1].cos().sum();
        };
        Layers layers;
        for (size_t i = 0; i < shapes.size(); ++i) {
          const at::Tensor strided = random({3, 2}, i).t();
          layers.push_back(layer_of(std::to_string(i), {0.1 * random(shapes[i], i), strided}, mix));
        }
        return layers;
      };
      const Twins twins(build, world, axes, options);
      for (const Parameter& parameter : twins.sharded.parameters()) {
        EXPECT_TRUE(parameter.gather(at::ones_like(parameter.local())).equal(at::ones(parameter.shape())));
      }
      expect_values(twins.sharded.parameters(), parameters(twins.plain), /*tolerance=*/0);
      for (const Accumulation mode : modes) {
        twins.sharded.set_accumulation(mode);
        twins.backward();
      }
      twins.expect_parity_and_step();
    });
  }
}

TEST(FullyShard, DeferredLayersAreBuiltOneAtATimeAndEqualThoseOfOneProcess) {
  on_mesh(2, 3, [](const Group& world, const DataAxes& axes) {
    Parameters built;
    int64_t most_whole = 0;
    const auto build = [&] {
      const auto module = std::make_shared<torch::nn::Module>();
      const at::Tensor weight = module->register_parameter("weight", Parameter({10, 10}, {.std = 0.3}).tensor());
      const at::Tensor gain = module->register_parameter("gain", Parameter({}, {.mean = 1, .std = 0.1}).tensor());
      const at::Tensor table = module->register_buffer("table", at::linspace(1, 2, 10));
      const at::Tensor unsaved = at::linspace(0, 1, 10);
      built.emplace_back(weight);
      const auto whole = [](const Parameter& parameter) { return parameter.local().numel() == 100; };
      most_whole = std::max<int64_t>(most_whole, std::ranges::count_if(built, whole));
      return Layer::Body(module,
                         [=](const Tensors& x) { return Tensors{project(x[0], {weight}) * gain * table + unsaved}; });
    };
    const auto deferred = [&] {
      return Layers{Layer::deferred("a", build), Layer::deferred("b", build), Layer::deferred("c", build)};
    };
    const Twins twins(deferred, world, axes);
    EXPECT_EQ(most_whole, 0);
    twins.sharded.parameters();
    EXPECT_EQ(most_whole, 1);
    for (const Layers& model : {twins.plain, twins.layers}) initialize(parameters(model), 3);
    expect_values(twins.sharded.parameters(), parameters(twins.plain), /*tolerance=*/0);
    twins.backward();
    twins.expect_parity_and_step();
    EXPECT_TRUE(twins.sharded.full_state().at("b.table").equal(at::linspace(1, 2, 10)));
  });
}

TEST(FullyShard, EveryRankStartsFromTheFirstRanksValues) {
  on_mesh(2, 2, [](const Group& world, const DataAxes& axes) {
    const Layers layers = MlpStack(kDepth, world.rank())->as_layers();
    const at::Tensor buffer = layers[0].module().register_buffer("count", at::full({}, world.rank() + 1));
    expect_values(fully_shard(layers, axes).parameters(), parameters(mlp_layers()), /*tolerance=*/0);
    EXPECT_EQ(buffer.item<int>(), 1);
  });
}

TEST(FullyShard, OneShardIsTheModulesOwnMemory) {
  on_mesh(2, 1, [](const Group& world, const DataAxes& axes) {
    const Layer layer =
        layer_of("only", {square_weight(1)}, [](const auto& x, const auto& w) { return x.matmul(w[0]); });
    const Parameter weight = layer.parameters()[0];
    const void* values = weight.tensor().const_data_ptr();
    const void* gradient = nullptr;
    weight.tensor().register_hook([&gradient](const at::Tensor& computed) { gradient = computed.const_data_ptr(); });
    fully_shard(layer, axes);
    loss_of({layer}, batch_of(world)).backward();
    EXPECT_EQ(weight.local().const_data_ptr(), values);
    EXPECT_EQ(weight.local().grad().const_data_ptr(), gradient);
  });
}

TEST(FullyShard, AForwardWithoutBackwardLeavesNothingStale) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    const Twins twins(mlp_layers, world, axes, {.reshard_after_forward = false, .overlap = true});
    for (const bool with_graph : {true, false}) {
      twins.backward();
      {
        const at::AutoGradMode mode(with_graph);
        EXPECT_TRUE(close(loss_of({twins.layers[0]}, batch_of(world)), loss_of({twins.plain[0]}, batch_of(world))));
      }
      twins.expect_parity_and_step();
    }
    twins.backward();
    twins.expect_parity_and_step();
  });
}

TEST(FullyShard, LayersMayChangeTensorsInPlaceAndReturnViewsOfParameters) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    const auto build = [] {
      const auto rows = [](const at::Tensor& x, const Tensors& w) { return w[0].narrow(0, 0, x.size(0)); };
      const auto copy = [](const at::Tensor& x, const Tensors& w) { return x.matmul(w[0]); };
      const auto in_place = [](const at::Tensor& x, const Tensors& w) { return project(x.relu_(), w); };
      return Layers{layer_of("rows", {square_weight(1)}, rows), layer_of("copy", {square_weight(2)}, copy),
                    layer_of("in_place", {square_weight(3)}, in_place)};
    };
    const Twins twins(build, world, axes);
    twins.backward([&](const Layers& model) {
      const at::Tensor loss = loss_of(model, batch_of(world));
      loss.backward({}, /*retain_graph=*/true);
      return loss;
    });
    twins.expect_parity_and_step();
  });
}

TEST(FullyShard, ZeroGradOnTheModuleReachesTheShards) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    const Twins twins(mlp_layers, world, axes);
    twins.backward();
    for (const Layers& model : {twins.plain, twins.layers}) {
      for (const Layer& layer : model) layer.module().zero_grad();
    }
    twins.backward([&](const Layers& model) { return loss_of({model[0], model[2]}, batch_of(world, 1)); });
    twins.expect_parity_and_step();
  });
}

TEST(FullyShard, TrainingGoesOnAfterABackwardThatThrew) {
  on_mesh(2, 2, [](const Group& world, const DataAxes& axes) {
    const Twins twins(mlp_layers, world, axes, {.overlap = true});
    const at::Tensor middle = twins.layers[0]({batch_of(world)})[0];
    middle.register_hook([](const at::Tensor&) { throw Error("planted"); });
    EXPECT_THAT([&] { loss_of({twins.layers[1], twins.layers[2]}, middle).backward(); }, throws<Error>("planted"));
    descend(twins.sharded.parameters(), /*lr=*/0);
    twins.backward();
    twins.expect_parity_and_step();
  });
}

TEST(FullyShard, RanksThatCallDifferentUnitsOfOneSizeFailWithBothNames) {
  for (const Backend backend : {Backend::Shm, Backend::Gloo}) {
    for (const int shards : {2, 1}) {
      const auto call_one_each = [](const Group& world, const DataAxes& axes) {
        const Layers layers = mlp_layers();
        fully_shard(layers, axes);
        loss_of({layers[world.rank()]}, batch_of(world)).backward();
      };
      EXPECT_THAT([&] { on_mesh(2 / shards, shards, call_one_each, backend); },
                  throws<Error>("for 'layers.0'", "for 'layers.1'"));
    }
  }
  const auto call_namesakes = [](const Group& world, const DataAxes& axes) {
    const std::array models = {mlp_layers(), mlp_layers()};
    for (const Layers& layers : models) fully_shard(layers, axes);
    loss_of(models.at(world.rank()), batch_of(world));
  };
  EXPECT_THAT([&] { on_mesh(1, 2, call_namesakes); }, throws<Error>("for 'layers.0'", "another layer of that name"));
}

TEST(FullyShard, MistakesAreExplained) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    const auto shard = [&](const ShardOptions& options) { return [=] { fully_shard(mlp_layers(), axes, options); }; };
    EXPECT_THAT(shard({.reduce = Reduce::Max}), throws("mean or sum", "max"));
    EXPECT_THAT(shard({.compute_dtype = at::kInt}), throws("compute_dtype", "Int"));
    EXPECT_THAT([&] { fully_shard(mlp_layers(), {world, world}); }, throws("'world' is both axes"));
    EXPECT_THAT([&] { fully_shard(Layer("odd", Mlp(4, 4 + world.rank())), axes); }, throws("odd.up.weight", "rank 1"));

    MlpStack model(kDepth);
    const Layers layers = model->as_layers();
    const auto sharded = fully_shard(layers, axes);
    const at::Tensor x = batch_of(world);
    EXPECT_THAT([&] { fully_shard(layers, axes); }, throws("'layers.0' is sharded already"));
    EXPECT_THAT([&] { sharded["layer.1"]; }, throws("'layer.1'", "layers.1"));
    EXPECT_THAT([&] { model(x); }, throws<c10::Error>("'layers.0.norm.", "through the braid::Layer"));
    EXPECT_THAT([&] { loss_of(layers, x).backward({}, true, /*create_graph=*/true); }, throws("second derivative"));

    loss_of(layers, x).backward();
    EXPECT_THAT([&] { torch::optim::SGD(model->parameters(), 0.1).step(); }, throws<c10::Error>("local_tensors"));
    const at::Tensor loss = loss_of(layers, x);
    descend(sharded.parameters());
    EXPECT_THAT([&] { loss.backward(); }, throws<c10::Error>("modified by an inplace operation"));
  });
}

}  // namespace
}  // namespace braid::test
