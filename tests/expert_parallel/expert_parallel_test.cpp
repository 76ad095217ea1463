#include "tests/expert_parallel/mixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/ranks.h"

#include <random>

namespace braid::test {
namespace {

constexpr int64_t kDim = LoopedExpertsImpl::kDim;

at::Tensor summed_loss(const Layers& layers, const at::Tensor& tokens, const at::Tensor& choices) {
  return forward(layers, {tokens}, {{"choices", choices}})[0].square().sum();
}

enum class Wrapper : uint8_t { Fsdp, Hsdp, Ddp };

struct Case {
  int64_t experts = 4;
  int dp = 1;
  int ep = 2;
  std::vector<int64_t> choices;  // Of the whole batch's tokens.
  Wrapper wrapper = Wrapper::Fsdp;
  Reduce reduce = Reduce::Sum;
  std::optional<Recompute> recomputed;
  Backend backend = Backend::Shm;
};

/// Two steps of AdamW with clipping give the gradients, norms and weights of one process.
void expect_one_process(const Case& given) {
  const at::Tensor choices = at::tensor(given.choices);
  const at::Tensor tokens = random({choices.numel(), kDim}, 1);
  const int ranks = given.dp * given.ep;
  const auto train = [&](const Group& world) {
    const Mesh mesh(world, {{"dp", given.dp}, {"ep", given.ep}});
    const Layers plain = mixtures(given.experts);
    const Layers layers = mixtures(given.experts, /*seed=*/10 * static_cast<uint64_t>(world.rank()));
    parallelize(layers, mesh["ep"], expert_plan());
    for (const Layer& layer : given.recomputed ? layers : Layers()) recompute(layer, *given.recomputed);
    std::optional<DataParallel<Layers>> replicas;
    if (given.wrapper == Wrapper::Ddp) {
      replicas.emplace(layers, world, DataParallelOptions{.reduce = given.reduce});
    } else {
      fully_shard(layers, given.wrapper == Wrapper::Hsdp ? DataAxes(mesh["dp"], mesh["ep"]) : world,
                  {.reduce = given.reduce});
    }

    const AdamWOptions options{.lr = 0.01, .eps = 1e-3};
    AdamW optimizer(parameters(layers), options);
    AdamW plain_optimizer(parameters(plain), options);
    const Range own = even_part(choices.numel(), world.rank(), ranks);
    for (int step = 0; step < 2; ++step) {
      // The second step leaves other experts without tokens, and their moments must still decay.
      const at::Tensor now = (choices + step) % given.experts;
      (summed_loss(plain, tokens, now) / (given.reduce == Reduce::Mean ? ranks : 1)).backward();
      summed_loss(layers, tokens.narrow(0, own.start, own.length), now.narrow(0, own.start, own.length)).backward();
      expect_gradients(parameters(layers), parameters(plain), 2e-5);
      const double norm = clip_gradient_norm(parameters(plain), 1, Group());
      EXPECT_NEAR(clip_gradient_norm(parameters(layers), 1, world), norm, 1e-5 * norm);
      for (AdamW* one : {&optimizer, &plain_optimizer}) {
        one->step();
        one->zero_grad();
      }
      expect_values(parameters(layers), parameters(plain));
    }
  };
  on_ranks(ranks, train, given.backend);
}

TEST(ExpertParallel, FiveExpertsOnTwoRanksGiveTheGradientsOfOneProcess) {
  for (const Backend backend : {Backend::Shm, Backend::Gloo})
    expect_one_process({.experts = 5, .choices = {4, 0, 2, 2, 3, 1, 0, 4, 2}, .backend = backend});
}

TEST(ExpertParallel, RanksWithoutTokensOrRowsKeepTheOptimiserStateOfOneProcess) {
  for (const Wrapper wrapper : {Wrapper::Fsdp, Wrapper::Ddp}) {
    expect_one_process({.experts = 3, .ep = 3, .choices = {1, 1, 1, 1, 1}, .wrapper = wrapper});
    expect_one_process({.dp = 2, .choices = {1}, .wrapper = wrapper});
  }
}

TEST(ExpertParallel, RandomLayoutsGiveTheGradientsOfOneProcess) {
  std::mt19937 random(3);
  const auto draw = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
  for (int trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    Case given{.dp = draw(1, 3), .ep = draw(2, 3)};
    given.experts = draw(given.ep, 7);
    given.choices.resize(draw(1, 20));
    for (int64_t& choice : given.choices) choice = draw(0, static_cast<int>(given.experts) - 1);
    given.wrapper = static_cast<Wrapper>(draw(0, 2));
    given.reduce = draw(0, 1) == 0 ? Reduce::Sum : Reduce::Mean;
    if (draw(0, 1) == 0) given.recomputed = draw(0, 1) == 0 ? Recompute::Full : Recompute::Selective;
    given.backend = trial % 5 == 0 ? Backend::Gloo : Backend::Shm;
    expect_one_process(given);
  }
}

TEST(ExpertParallel, RanksThatShareFewExpertsEachKeepAPartOfEveryExpert) {
  on_ranks(4, [](const Group& world) {
    const Layers layers = mixtures(2);
    parallelize(layers, Mesh(world, {{"dp", 2}, {"ep", 2}})["ep"], expert_plan());
    fully_shard(layers, world);
    for (const Parameter& parameter : parameters(layers)) {
      if (parameter.name() != "layers.0.experts.up") continue;
      EXPECT_EQ(parameter.local().sizes(), at::IntArrayRef({1, kDim / 2, LoopedExpertsImpl::kHidden}));
      EXPECT_EQ(parameter.offsets(), at::IntArrayRef({world.rank() % 2, world.rank() / 2 * kDim / 2, 0}));
    }
  });
}

TEST(ExpertParallel, FsdpAloneSpreadsAFewExpertsOverRanksThatDivideNoDimension) {
  expect_one_process({.experts = 2, .dp = 5, .ep = 1, .choices = {0, 1, 1, 0, 1, 1, 1}});
  on_ranks(5, [](const Group& world) {
    const Layers layers = mixtures(2);
    for (const Parameter& parameter : fully_shard(layers, world).parameters()) {
      if (parameter.name() != "layers.0.experts.down") continue;
      EXPECT_EQ(parameter.local().sizes(), at::IntArrayRef({2, world.rank() < 4 ? 1 : 0, kDim}));
    }
  });
}

TEST(ExpertParallel, AStageRunsBackwardEvenIfOnlyAnotherRankIsSentAGradient) {
  // The last layer ignores its input if the first token goes to expert 0.
  const auto make_model = [] {
    Layers layers = mixtures(3);
    const torch::nn::Linear head(kDim, 1);
    randomize(*head, 7);
    const auto run = [module = head.ptr()](const Tensors& x) {
      return Tensors{module->forward(x[1][0].item<int64_t>() == 0 ? at::ones_like(x[0]) : x[0])};
    };
    layers.push_back(Layer("head", {head.ptr(), run}).read("choices"));
    return layers;
  };
  const at::Tensor tokens = random({2, 4, kDim}, 1);
  const at::Tensor choices = at::tensor({0, 1, 2, 2, 1, 0, 2, 1}, at::kLong).view({2, 4});
  for (const char* schedule : {"1F1B", "ZB-H1"}) {
    on_ranks(4, [&](const Group& world) {
      const Mesh mesh(world, {{"pp", 2}, {"ep", 2}});
      const Layers plain = make_model();
      for (int rank = 0; rank < 2; ++rank) summed_loss(plain, tokens[rank], choices[rank]).backward();

      const Layers layers = make_model();
      parallelize(layers, mesh["ep"], expert_plan());
      Pipeline pipeline(split(layers, {"head"}), schedule, 1, mesh["pp"],
                        [](const Tensors& outputs, const Tensors& /*targets*/) { return outputs[0].square().sum(); });
      fully_shard(pipeline.layers(), mesh["ep"], {.reduce = Reduce::Sum});
      const int own = mesh["ep"].rank();
      pipeline.step({.inputs = {tokens[own]}, .named = {{"choices", choices[own]}}});
      expect_gradients(pipeline.parameters(), parameters(plain), mesh["pp"]);
    });
  }
}

TEST(ExpertParallel, GradientsThatNothingWouldReduceAreRefused) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"dp", 2}, {"ep", 2}});
    const auto divided = [&] {
      const Layers layers = mixtures(4);
      parallelize(layers, mesh["ep"], expert_plan());
      return layers;
    };
    EXPECT_THAT([&] { fully_shard(divided(), mesh["dp"]); }, throws("a group that includes 'ep'"));
    EXPECT_THAT([&] { return DataParallel(divided(), mesh["dp"]); }, throws("a group that includes 'ep'"));
    DataParallel replicas(divided(), world);
    EXPECT_THAT([&] { replicas.set_weight(2); }, throws("set_weight", "'ep' exchange gradients"));
    EXPECT_THAT([&] { replicas.join([] {}); }, throws("join", "'ep' exchange gradients"));
    const at::Tensor loss = summed_loss(divided(), random({1, kDim}, 0), at::zeros({1}, at::kLong));
    EXPECT_THAT([&] { loss.backward(); }, throws("nothing reduces their gradients"));
  });
}

TEST(ExpertParallel, ModulesAndPlansThatDoNotFitAreRefused) {
  on_ranks(2, [](const Group& world) {
    EXPECT_THAT([&] { parallelize(mixtures(1), world, expert_plan()); }, throws("has 1 experts", "at most 1 ranks"));
    EXPECT_THAT([&] { parallelize(mixtures(4), world, {{"layers.*", ExpertParallel()}}); },
                throws("experts on dimension 0", "layers.0.gate.weight"));
    const Plan mixed = {{"layers.*.experts", ExpertParallel()}, {"layers.*.gate", Colwise()}};
    EXPECT_THAT([&] { parallelize(mixtures(4), world, mixed); }, throws("two plans"));

    const Layers layers = mixtures(4);
    parallelize(layers, world, expert_plan());
    EXPECT_THAT([&] { parallelize(layers, world, expert_plan()); }, throws("an earlier plan has cut"));
    auto& experts = *dynamic_cast<MixtureImpl&>(layers[1].module()).experts;
    const at::Tensor rows = at::ones({3, kDim});
    EXPECT_THAT([&] { experts.forward(rows, at::ones({2}, at::kLong), rows); }, throws("counts of shape [4]"));
    EXPECT_THAT([&] { experts.forward(rows, at::ones({4}, at::kLong), rows); }, throws("got 3 rows", "sum is 4"));
    EXPECT_THAT([&] { experts.forward(rows, at::zeros({4}, at::kLong), rows[0]); }, throws("input 2", "needs 3"));
  });
}

}  // namespace
}  // namespace braid::test
