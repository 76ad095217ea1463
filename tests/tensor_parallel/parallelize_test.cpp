#include <braid/comm/mesh.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/nn/recompute.h>
#include <braid/nn/verify.h>
#include <braid/pipeline/pipeline.h>
#include <braid/tensor_parallel/parallelize.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

namespace braid::test {
namespace {

namespace nn = torch::nn;

// For three MLPs. With `dim`, the stream between them is sharded along it.
Plan mlp_plan(std::optional<int64_t> dim) {
  if (!dim) return {{"layers.*.up", Colwise()}, {"layers.*.down", Rowwise()}};
  return {{"layers.0", RedistributeInput{kReplicated, sharded(*dim)}},
          {"layers.*.norm", SequenceParallel{*dim}},
          {"layers.*.up", Colwise()},
          {"layers.*.down", Rowwise{.output = sharded(*dim)}},
          {"layers.2", RedistributeOutput{sharded(*dim), kReplicated}}};
}

at::Tensor mlp_input(int step, int replica) { return random({2, 5, MlpStackImpl::kDim}, (10 * step) + replica); }

// Three updates of two backward passes each.
void expect_plain_training(const Layers& layers, const Group& replicas, const std::function<Tensors(Tensors)>& run) {
  MlpStack reference(3);
  for (int step = 0; step < 6; ++step) {
    const at::Tensor x = mlp_input(step, replicas.rank()).requires_grad_();
    run({x})[0].square().mean().backward();
    for (int replica = 0; replica < replicas.size(); ++replica) {
      const at::Tensor plain_x = mlp_input(step, replica).requires_grad_();
      (reference(plain_x).square().mean() / replicas.size()).backward();
      if (replica == replicas.rank()) {
        EXPECT_TRUE(close(x.grad(), plain_x.grad() * replicas.size()));
      }
    }
    expect_gradients(parameters(layers), parameters(*reference));
    if (step % 2 == 0) continue;
    descend(parameters(layers), 0.002);
    descend(parameters(*reference), 0.002);
  }
}

TEST(Parallelize, MlpsTrainAsInOneProcessAloneAndUnderDataParallelism) {
  for (const std::optional<int64_t> dim : {std::optional<int64_t>(), {0}, {1}}) {
    SCOPED_TRACE(dim.value_or(-1));
    for (int ranks = 2; ranks <= 4; ++ranks) {
      on_ranks(ranks, [&](const Group& world) {
        const Layers layers = MlpStack(3, /*seed=*/world.rank())->as_layers();
        parallelize(layers, world, mlp_plan(dim));
        expect_plain_training(layers, Group(), [&](Tensors x) { return forward(layers, std::move(x)); });
      });
    }
    on_ranks(6, [&](const Group& world) {
      const Mesh mesh(world, {{"dp", 2}, {"tp", 3}});
      const Layers sharded = MlpStack(3)->as_layers();
      parallelize(sharded, mesh["tp"], mlp_plan(dim));
      fully_shard(sharded, mesh["dp"]);
      expect_plain_training(sharded, mesh["dp"], [&](Tensors x) { return forward(sharded, std::move(x)); });
    });
    on_ranks(4, [&](const Group& world) {
      const Mesh mesh(world, {{"dp", 2}, {"tp", 2}});
      const Layers layers = MlpStack(3)->as_layers();
      parallelize(layers, mesh["tp"], mlp_plan(dim));
      DataParallel replicas(layers, mesh["dp"]);
      expect_plain_training(layers, mesh["dp"], [&](Tensors x) { return replicas(std::move(x)); });
    });
  }
}

TEST(Parallelize, ComposesWithAPipelineWhoseStepsAccumulate) {
  on_ranks(6, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 3}, {"tp", 2}});
    const Layers layers = MlpStack(3)->as_layers();
    parallelize(layers, mesh["tp"], mlp_plan(1));
    Pipeline pipeline(balance(layers, 3), "ZB-H1", 2, mesh["pp"],
                      [](const Tensors& y, const Tensors&) { return y[0].square().mean(); });
    MlpStack reference(3);
    for (int step = 0; step < 2; ++step) {
      pipeline.step({{mlp_input(step, 0)}});
      reference(mlp_input(step, 0)).square().mean().backward();
      expect_gradients(pipeline.parameters(), parameters(*reference), mesh["pp"]);
    }
  });
}

at::Tensor penalty(const Tensors& weights) {
  at::Tensor sum = at::zeros({});
  for (const at::Tensor& weight : weights) sum = sum + weight.square().sum();
  return sum;
}

TEST(Parallelize, APenaltyInTheLossIsRefusedAndIsRightInABackwardOfItsOwn) {
  for (const Recompute mode : {Recompute::None, Recompute::Full}) {
    on_ranks(2, [&](const Group& world) {
      const MlpStack model(3);
      const Layers layers = model->as_layers();
      parallelize(layers, world, mlp_plan(std::nullopt));
      recompute(layers, mode);
      const auto loss = [&] { return forward(layers, {mlp_input(0, 0)})[0].square().mean(); };
      const at::Tensor early = penalty(model->parameters());
      EXPECT_THAT([&] { (loss() + early).backward(); }, throws("uses 'layers.", "weight decay"));
      EXPECT_THAT([&] { (loss() + penalty(model->parameters())).backward(); }, throws("uses 'layers."));

      descend(parameters(layers), /*lr=*/0);
      MlpStack reference(3);
      for (int step = 0; step < 2; ++step) {
        loss().backward();
        penalty(model->parameters()).backward();
        (reference(mlp_input(0, 0)).square().mean() + penalty(reference->parameters())).backward();
        expect_gradients(parameters(layers), parameters(*reference));
      }
    });
  }
}

TEST(Parallelize, ALossMayUseAllButWhatIsInsideTheModel) {
  on_ranks(2, [](const Group& world) {
    const Layers layers = MlpStack(3)->as_layers();
    parallelize(layers, world, mlp_plan(std::nullopt));
    const at::Tensor hidden = layers[0]({mlp_input(0, 0)})[0];
    const at::Tensor output = forward({layers[1], layers[2]}, {hidden})[0];
    EXPECT_THAT([&] { (output + hidden + forward(layers, {mlp_input(1, 0)})[0]).sum().backward(); },
                throws("from inside a tensor-parallel model", "one more output"));
    const at::Tensor gain = layers[1].module().named_parameters()["norm.weight"];
    for (const at::Tensor& input : {gain, gain * mlp_input(0, 0)}) {
      EXPECT_THAT([&] { forward(layers, {input})[0].sum().backward(); }, throws("uses 'layers.1.norm.weight'"));
    }

    descend(parameters(layers), /*lr=*/0);
    const Layers reference = MlpStack(3)->as_layers();
    for (const Layers& model : {layers, reference}) {
      const at::Tensor encoded = mlp_input(0, 0).requires_grad_().tanh();
      const at::Tensor first = forward(model, {encoded})[0].tanh();
      (forward(model, {first})[0] + first + encoded).square().mean().backward();
      forward(model, {mlp_input(1, 0)})[0].backward(mlp_input(2, 0));
    }
    expect_gradients(parameters(layers), parameters(reference));
  });
}

TEST(Parallelize, AnOutputMayDependOnAParameterAlone) {
  const auto make = [] {
    const auto head = std::make_shared<nn::Module>();
    const at::Tensor scale = head->register_parameter("scale", at::full({}, 0.5));
    Layers layers = MlpStack(3)->as_layers();
    layers.emplace_back("head", Layer::Body(head, [scale](Tensors x) { return Tensors{x[0], scale.exp()}; }));
    return layers;
  };
  const auto loss = [](const Tensors& y, const Tensors& /*targets*/) { return (y[0] * y[1]).square().mean(); };
  on_ranks(2, [&](const Group& world) {
    const Layers layers = make();
    parallelize(layers, world, mlp_plan(std::nullopt));
    Pipeline(balance(layers, 2), "ZBVZeroBubble", 2, Group(), loss).step({{mlp_input(0, 0)}});
    const Layers reference = make();
    loss(forward(reference, {mlp_input(0, 0)}), {}).backward();
    expect_gradients(parameters(layers), parameters(reference));
  });
}

TEST(Parallelize, APenaltyInAPipelinesLossIsRefused) {
  for (const char* schedule : {"1F1B", "ZB-H1"}) {
    on_ranks(2, [&](const Group& world) {
      const MlpStack model(3);
      const Layers layers = model->as_layers();
      parallelize(layers, world, mlp_plan(std::nullopt));
      Pipeline pipeline({layers}, schedule, 2, Group(),
                        [&](const Tensors& y, const Tensors&) { return y[0].mean() + penalty(model->parameters()); });
      EXPECT_THAT([&] { pipeline.step({{mlp_input(0, 0)}}); }, throws("uses 'layers.", "weight decay"));
    });
  }
}

// It has parameters that the plan leaves out in each kind of place: among replicated, sharded and partial values.
struct Classifier : nn::Module {
  Classifier() { randomize(*this, 0); }

  at::Tensor forward(const at::Tensor& tokens) {
    const at::Tensor x = embed(tokens) * before;
    return head(down((up(x) * within).tanh()) + (x * after));
  }

  Hooked<nn::Embedding> embed =
      register_module("embed", Hooked<nn::Embedding>(nn::EmbeddingOptions(11, 6).padding_idx(7)));
  nn::Linear up = register_module("up", nn::Linear(6, 7));
  Hooked<nn::Linear> down = register_module("down", Hooked<nn::Linear>(7, 6));
  Hooked<nn::Linear> head = register_module("head", Hooked<nn::Linear>(6, 5));
  at::Tensor before = register_parameter("before", torch::empty({6}));
  at::Tensor within = register_parameter("within", torch::empty({}));
  at::Tensor after = register_parameter("after", torch::empty({6}));
};

const at::Tensor& some_tokens() {
  static const at::Tensor tokens = at::arange(12).remainder(11).view({3, 4});
  return tokens;
}

TEST(Parallelize, ParametersLeftOutGetTheRightGradientWhereverTheyAreUsedAndStayIdentical) {
  on_ranks(3, [](const Group& world) {
    // In double, since the gradient of a scalar is one sum, whose terms may nearly cancel.
    const auto net = std::make_shared<Classifier>();
    Classifier reference;
    net->to(at::kDouble);
    reference.to(at::kDouble);
    const Layer model("", net);
    parallelize(model, world,
                {{"embed", VocabularyParallel()},
                 {"up", Colwise()},
                 {"down", Rowwise()},
                 {"head", Colwise{.gather_output = true}}});
    for (int step = 0; step < 3; ++step) {
      model({some_tokens()})[0].logsumexp(-1).sum().backward();
      reference.forward(some_tokens()).logsumexp(-1).sum().backward();
      EXPECT_LT(compare_gradients(model.parameters(), parameters(reference), world)[0].relative, 1e-10);
      descend(model.parameters());
      descend(parameters(reference));
    }
    const at::Tensor own = model.module().named_parameters()["after"].detach();
    const at::Tensor first = own.clone();
    world.broadcast(first, 0).wait();
    EXPECT_TRUE(own.equal(first));
  });
}

TEST(CompareGradients, NoticesOneWrongReplicaAndAMissingParameter) {
  on_ranks(2, [](const Group& world) {
    MlpStack model(1);
    MlpStack reference(2);
    DataParallel replicas(model, world);
    replicas(mlp_input(0, 0)).sum().backward();
    reference->layers->ptr<MlpImpl>(0)->forward(mlp_input(0, 0)).sum().backward();
    if (world.rank() == 1) model->named_parameters()["layers.0.up.bias"].grad().mul_(1.01);
    const std::vector<GradientError> errors = compare_gradients(replicas.parameters(), parameters(*reference), world);
    EXPECT_THAT(errors[5].name, ::testing::StartsWith("layers.1."));
    EXPECT_TRUE(std::isinf(errors[5].relative));
    EXPECT_EQ(errors[6].name, "layers.0.up.bias");
    EXPECT_NEAR(errors[6].relative, 0.01, 1e-4);
    EXPECT_LT(errors[7].relative, 1e-6);
  });
}

TEST(Parallelize, MistakesAreExplained) {
  on_ranks(2, [](const Group& world) {
    const auto running = [&](const Plan& plan) {
      return [&world, plan] {
        const Layer model("", std::make_shared<Classifier>());
        parallelize(model, world, plan);
        model({some_tokens()});
      };
    };
    EXPECT_THAT(running({{"upp", Colwise()}}), throws("'upp'", "did you mean 'up'"));
    EXPECT_THAT(running({{"up", Rowwise()}}), throws("'up'", "braid::Hooked"));
    EXPECT_THAT(running({{"up", SequenceParallel()}}), throws("'up'", "braid::Hooked"));
    EXPECT_THAT(running({{"", Colwise()}}), throws("matrix 'weight'"));
    EXPECT_THAT(running({{"down", Rowwise()}}), throws("'down' is Rowwise", "got 7", "Colwise"));
    EXPECT_THAT(running({{"head", Colwise()}}), throws("output 0", "differs between the ranks"));
    EXPECT_THAT(running({{"down", Colwise()}, {"down", Rowwise()}}), throws("'down.weight' in two ways"));
    EXPECT_THAT(running({{"up", Colwise{[](int64_t, int rank, int) { return Range{rank, 3}; }}}}),
                throws("'up.weight'", "cover"));
    EXPECT_THAT([&] { parallelize(MlpStack(1)->as_layers(), world, {{"layer.*.up", Colwise()}}); },
                throws("in no layer"));

    const auto module = std::make_shared<Classifier>();
    const Layer model("", module);
    parallelize(model, world, {{"embed", VocabularyParallel()}});
    EXPECT_THAT([&] { module->forward(some_tokens()); }, throws("'embed' is tensor-parallel", "braid::Layers"));
    EXPECT_THAT([&] { model({some_tokens() + 1}); }, throws("token 11", "0 to 10"));
    EXPECT_THAT([&] { parallelize(model, world, {}); }, throws("distributed already"));
  });
}

TEST(ExactSums, ReportATermThatCouldOverflow) {
  const Layer layer("layer", nn::Linear(2, 2));
  fully_shard(layer, Group(), {.reduce = Reduce::Sum, .exact_terms = 64});
  EXPECT_THAT([&] { layer({at::full({1, 2}, 33.0)})[0].sum().backward(); },
              throws<Error>("'layer.weight'", "33", "overflow", "below 32"));
  EXPECT_THAT([] { fully_shard(Layer("", nn::Linear(2, 2)), Group(), {.exact_terms = 1}); }, throws("Reduce::Sum"));
}

}  // namespace
}  // namespace braid::test
