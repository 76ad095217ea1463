// The stock calls that a ported program keeps are right, or throw and name the call of braid's to use.

#include <braid/braid.h>

#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/temp_folder.h"

namespace braid::test {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

struct ClonableImpl : nn::Cloneable<ClonableImpl> {
  ClonableImpl() {
    ClonableImpl::reset();
    randomize(*this, 0);
  }

  void reset() override {
    up = register_module("up", nn::Linear(kWidth, 12));
    norm = register_module("norm", nn::BatchNorm1d(nn::BatchNorm1dOptions(kWidth).affine(false)));
    down = register_module("down", Hooked<nn::Linear>(12, kWidth));
  }

  at::Tensor forward(const at::Tensor& x) { return norm(down(up(x))); }
  Layers as_layers() const { return {Layer("up", up), Layer("down", down), Layer("norm", norm)}; }

  nn::Linear up = nullptr;
  nn::BatchNorm1d norm = nullptr;
  Hooked<nn::Linear> down = nullptr;
};
TORCH_MODULE(Clonable);

template <typename T>
std::string saved(const T& value) {
  std::ostringstream file;
  torch::save(value, file);
  return file.str();
}

template <typename T>
void load(T& value, const std::string& bytes) {
  torch::load(value, bytes.data(), bytes.size());
}

/// Runs `check` on two ranks for each way to leave a rank with a part of the model. `backward` adds to the gradients.
void on_partial_models(
    const std::function<void(const Parameters& parameters, const std::function<at::Tensor()>& backward,
                             const Group& world)>& check) {
  for (const std::string_view kind : {"fsdp", "tp", "pipeline"}) {
    on_ranks(2, [&](const Group& world) {
      SCOPED_TRACE(kind);
      const Layers layers = MlpStack(2)->as_layers();
      if (kind == "fsdp") fully_shard(layers, world);
      if (kind == "tp") parallelize(layers, world, mlp_plan());
      std::optional<Pipeline> pipeline;
      if (kind == "pipeline") pipeline.emplace(balance(layers, 2), "1F1B", 2, world, squared_error);
      const auto backward = [&] {
        if (pipeline) return pipeline->step(random_batch(0)).loss;
        at::Tensor loss = loss_of(layers, random_batch(0));
        loss.backward();
        return loss;
      };
      check(pipeline ? pipeline->parameters() : parameters(layers), backward, world);
    });
  }
}

TEST(StockCalls, DataParallelGoesOnReducingAfterLoadAndTo) {
  on_ranks(2, [](const Group& world) {
    MlpStack net(2);
    MlpStack reference(2, /*seed=*/1);
    DataParallel model(net, world);
    model(random_batch(0).inputs[0]).sum().backward();
    load(net, saved(reference));
    for (const auto dtype : {at::kFloat, at::kDouble}) {
      for (MlpStack module : {net, reference}) {
        module->to(dtype);
        module->zero_grad();
      }
      const at::Tensor x = random_batch(1).inputs[0].to(dtype);
      model->forward(x.chunk(2)[world.rank()]).square().mean().backward();
      reference(x).square().mean().backward();
      expect_gradients(model.parameters(), parameters(*reference));
    }
  });
}

TEST(StockCalls, ReplicasThatDriftApartAreRefused) {
  on_ranks(2, [](const Group& world) {
    const auto train = [&](double second_rate, bool check) {
      MlpStack net(2);
      DataParallel model(net, world, {.check_replicas = check});
      optim::SGD optimizer(net->parameters(), 0.01);
      for (int step = 0; step < 5; ++step) {
        if (step == 3 && world.rank() == 1) optimizer.param_groups()[0].options().set_lr(second_rate);
        optimizer.zero_grad();
        model(random({4, kWidth}, world.rank())).square().mean().backward();
        optimizer.step();
      }
    };
    train(0.01, /*check=*/true);
    train(0.009, /*check=*/false);
    EXPECT_THAT([&] { train(0.009, /*check=*/true); }, throws("different values of 'layers.", "ReduceLROnPlateau"));
  });
}

TEST(StockCalls, ShardsThatAreUpdatedAtDifferentRatesAreRefused) {
  const auto train = [](bool adam, int slower_rank, const Group& world) {
    const Mesh mesh(world, {{"replicate", 2}, {"shard", 2}});
    const Layers layers = MlpStack(2)->as_layers();
    const Tensors shards = local_tensors(fully_shard(layers, {mesh["replicate"], mesh["shard"]}).parameters());
    std::unique_ptr<optim::Optimizer> optimizer =
        std::make_unique<optim::SGD>(shards, optim::SGDOptions(0.01).momentum(0.9));
    if (adam) optimizer = std::make_unique<optim::Adam>(shards, 0.01);
    for (int step = 0; step < 5; ++step) {
      if (step == 3 && world.rank() >= slower_rank) optimizer->param_groups()[0].options().set_lr(0.005);
      optimizer->zero_grad();
      loss_of(layers, part_of(random_batch(step), world)).backward();
      optimizer->step();
    }
  };
  for (const bool adam : {false, true}) {
    on_ranks(4, std::bind_front(train, adam, 0));
    for (const int slower_rank : {2, 3}) {
      EXPECT_THAT([&] { on_ranks(4, std::bind_front(train, adam, slower_rank)); },
                  throws("different learning rates", "ReduceLROnPlateau"));
    }
  }
}

TEST(StockCalls, SingleShardsThatDriftApartAreRefused) {
  const auto train = [](int slower_rank, const Group& world) {
    const Layers layers = MlpStack(2)->as_layers();
    optim::Adam optimizer(local_tensors(fully_shard(layers, {world, Group()}).parameters()), 0.01);
    for (int step = 0; step < 5; ++step) {
      if (step == 3 && world.rank() >= slower_rank) optimizer.param_groups()[0].options().set_lr(0.005);
      optimizer.zero_grad();
      loss_of(layers, part_of(random_batch(step), world)).backward();
      optimizer.step();
    }
  };
  on_ranks(2, std::bind_front(train, 0));
  EXPECT_THAT([&] { on_ranks(2, std::bind_front(train, 1)); }, throws("values of 'layers.", "ReduceLROnPlateau"));
}

TEST(StockCalls, APipelineHidesTheOtherRanksStages) {
  for (const bool traced : {false, true}) {
    const TempFolder folder;
    on_ranks(2, [&](const Group& world) {
      Clonable net;
      const Stages stages = traced ? trace(net, random_batch(0).inputs, {"down"}) : split(net->as_layers(), {"down"});
      Pipeline pipeline(stages, "1F1B", 1, world, squared_error);
      EXPECT_FALSE(saved(net).empty());
      pipeline.step(random_batch(0));
      descend(pipeline.parameters());
      const auto names_the_call = throws<c10::Error>("another rank of the pipeline", "braid::gather_model");
      EXPECT_THAT([&] { saved(net); }, names_the_call);
      EXPECT_THAT([&] { net->clone(); }, names_the_call);
      EXPECT_THAT([&] { net(random_batch(0).inputs[0]); }, names_the_call);

      const Clonable reference;
      loss_of(reference->as_layers(), random_batch(0)).backward();
      descend(parameters(*reference));
      save_checkpoint(State().add(*net), folder.path() / "saved", world);
      const Clonable loaded;
      load_checkpoint(State().add(*loaded), folder.path() / "saved");
      expect_values(parameters(*loaded), parameters(*reference));
      EXPECT_TRUE(close(loaded->norm->running_var, reference->norm->running_var));
    });
  }
}

TEST(StockCalls, AStateOfAllLayersBuildsAndSavesOnlyTheRanksOwn) {
  const TempFolder folder;
  save_checkpoint(State().add(MlpStack(2, /*seed=*/1)->as_layers()), folder.path() / "saved");
  on_ranks(2, [&](const Group& world) {
    const Layers tied = tied_model(2, /*deferred=*/true);
    const Layers layers = {tied[1], tied[2]};
    const Pipeline pipeline(balance(layers, 2), "1F1B", 1, world, squared_error);
    load_checkpoint(State().add(layers), folder.path() / "saved", world);
    EXPECT_FALSE(layers[1 - world.rank()].is_built());
    expect_values(pipeline.parameters(), parameters(*MlpStack(2, /*seed=*/1)), world);
    EXPECT_THAT([&] { forward(layers, random_batch(0).inputs); }, throws("another rank of the pipeline"));
  });
}

TEST(StockCalls, AnOptimiserOverTheWholeModuleResumesTwiceInAPipeline) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    const MlpStack reference(2);
    optim::Adam unbroken(reference->parameters(), 0.01);
    for (int64_t step = 1; step <= 3; ++step) {
      const MlpStack net(2);
      Pipeline pipeline(balance(net->as_layers(), 2), "1F1B", 2, world, squared_error);
      optim::Adam optimizer(net->parameters(), 0.01);
      const State state = State().add(*net).add(optimizer, parameters(*net));
      Checkpoints checkpoints(folder / "run", world);
      checkpoints.resume(state);
      pipeline.step(random_batch(step));
      optimizer.step();
      checkpoints.save(state, step);

      unbroken.zero_grad();
      loss_of(reference->as_layers(), random_batch(step)).backward();
      unbroken.step();
      expect_values(pipeline.parameters(), parameters(*reference), world, 1e-4);
    }
  });
}

TEST(StockCalls, OneRankOfAPipelineCannotSaveTheModelAlone) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    for (const bool deferred : {false, true}) {
      const Layers layers = tied_model(2, deferred);
      const Pipeline pipeline(balance(layers, 2), "1F1B", 2, world, squared_error);
      EXPECT_THAT([&] { save_checkpoint(State().add(layers), folder / "half"); }, throws("the group of all ranks"));
    }
  });
}

TEST(StockCalls, LoadingIntoAShardOfOneRankIsRefused) {
  MlpStack net(1);
  const Layers layers = net->as_layers();
  fully_shard(layers, Group());
  load(net, saved(MlpStack(1, /*seed=*/1)));
  EXPECT_THAT([&] { loss_of(layers, random_batch(0)); }, throws("torch::load", "before fully_shard"));
}

TEST(StockCalls, APenaltyOnMasterWeightsIsRefusedUnderTensorParallelism) {
  on_ranks(2, [](const Group& world) {
    const Layers layers = MlpStack(1)->as_layers();
    parallelize(layers, world, mlp_plan());
    set_precision(layers, {.compute_dtype = at::kBFloat16});
    const at::Tensor penalty = parameters(layers)[0].local().square().sum();
    const at::Tensor loss = forward(layers, random_batch(0).inputs)[0].sum() + penalty;
    EXPECT_THAT([&] { loss.backward(); }, throws("'layers.0.norm.weight' outside its tensor-parallel model"));
  });
}

TEST(StockCalls, ATensorParallelModuleRefusesToBeSavedLoadedOrCloned) {
  on_ranks(2, [](const Group& world) {
    Clonable net;
    const std::string whole = saved(net);
    parallelize(Layer("", net), world, {{"up", Colwise()}, {"down", Rowwise()}});
    EXPECT_THAT([&] { saved(net); }, throws("'up.weight'", "braid::gather_model"));
    EXPECT_THROW(net->clone(), c10::Error);
    EXPECT_THAT([&] { load(net, whole); }, throws("'up.weight'", "load before you distribute"));
  });
}

TEST(StockCalls, ALocalNormOfAPartialGradientIsRefused) {
  on_partial_models([](const Parameters& parameters, const auto& backward, const Group& world) {
    backward();
    for (const double order : {2.0, std::numeric_limits<double>::infinity()}) {
      EXPECT_THAT([&] { nn::utils::clip_grad_norm_(local_tensors(parameters), 0.1, order); },
                  throws("braid::clip_gradient_norm"));
    }
    for (const Parameter& parameter : parameters) EXPECT_GT(parameter.local().grad().norm().item<double>(), 0);
    EXPECT_GT(clip_gradient_norm(parameters, 0.1, world), 0.1);
    EXPECT_THAT([&] { optim::LBFGS(local_tensors(parameters), {}).step(backward); }, throws("LBFGS"));
  });
}

TEST(StockCalls, AnOptimiserThatTorchLoadHasFilledIsRefused) {
  using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;
  const std::vector<Make> optimisers = {
      [](const Tensors& t) { return std::make_unique<optim::Adam>(t, optim::AdamOptions().weight_decay(0.1)); },
      [](const Tensors& t) { return std::make_unique<optim::AdamW>(t, optim::AdamWOptions()); },
      [](const Tensors& t) { return std::make_unique<optim::SGD>(t, optim::SGDOptions(0.01).momentum(0.9)); },
      [](const Tensors& t) { return std::make_unique<optim::RMSprop>(t, optim::RMSpropOptions()); },
      [](const Tensors& t) { return std::make_unique<optim::Adagrad>(t, optim::AdagradOptions()); }};
  on_partial_models([&](const Parameters& parameters, const auto& backward, const Group& /*world*/) {
    backward();
    for (const Make& make : optimisers) {
      const auto optimizer = make(local_tensors(parameters));
      optimizer->step();
      optimizer->step();
      load(*optimizer, saved(*optimizer));
      EXPECT_THAT([&] { optimizer->step(); }, throws("torch::load", "braid::State"));
    }
  });
}

TEST(StockCalls, WeightsThatWereLoadedBeforeThePipelineTrainWithAnyOptimiser) {
  on_ranks(2, [](const Group& world) {
    MlpStack net(2);
    const MlpStack reference(2, /*seed=*/1);
    load(net, saved(reference));
    Pipeline pipeline(balance(net->as_layers(), 2), "1F1B", 2, world, squared_error);
    pipeline.step(random_batch(0));
    optim::SGD(net->parameters(), 0.05).step();
    loss_of(reference->as_layers(), random_batch(0)).backward();
    descend(parameters(*reference));
    expect_values(pipeline.parameters(), parameters(*reference), world);
  });
}

TEST(StockCalls, EachRankLoadsItsOwnPerRankValue) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    int64_t games = 10 + world.rank();
    const State state = State().add(per_rank("games", world), games);
    save_checkpoint(state, folder.path() / "saved", world);
    games = 0;
    load_checkpoint(state, folder.path() / "saved", world);
    EXPECT_EQ(games, 10 + world.rank());
  });
}

}  // namespace
}  // namespace braid::test
