#include <braid/nn/recompute.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/tracer.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <torch/nn/functional/loss.h>

namespace braid::test {
namespace {

namespace functional = torch::nn::functional;

constexpr int64_t kClasses = MlpStackImpl::kDim;

// Seven samples of five positions. About half of the labels are `ignored`, and so are all of the first three samples'.
Batch labelled_batch(int64_t ignored, uint64_t seed) {
  const at::Tensor labels =
      random({7, 5, kClasses}, seed).argmax(-1).masked_fill(random({7, 5}, seed + 1) > 0, ignored);
  labels.narrow(0, 0, 3).fill_(ignored);
  return {.inputs = {random({7, 5, kClasses}, seed + 2)},
          .targets = {labels, random({7, 5, kClasses}, seed + 3).argmax(-1)}};
}

at::Tensor token_loss(const at::Tensor& logits, const at::Tensor& labels,
                      const functional::CrossEntropyFuncOptions& options = {}) {
  return functional::cross_entropy(logits.reshape({-1, kClasses}), labels.reshape(-1), options);
}

at::Tensor summed_loss(const at::Tensor& logits, const at::Tensor& labels) {
  return token_loss(logits, labels, functional::CrossEntropyFuncOptions().reduction(torch::kSum));
}

void expect_one_process(const Pipeline::Loss& loss_of, int64_t ignored = -100, const StepOptions& options = {}) {
  on_ranks(2, [&](const Group& world) {
    MlpStack reference(2);
    Pipeline pipeline(balance(MlpStack(2)->as_layers(), 2), "ZB-H1", 3, world, loss_of);
    for (const uint64_t seed : {0, 10}) {
      const Batch batch = labelled_batch(ignored, seed);
      const at::Tensor loss = loss_of({reference(batch.inputs[0])}, batch.targets);
      loss.backward();
      EXPECT_TRUE(close(pipeline.evaluate(batch, options).loss, loss));
      EXPECT_TRUE(close(pipeline.step(batch, options).loss, loss));
      expect_gradients(pipeline.parameters(), parameters(*reference), world);
    }
  });
}

TEST(PipelineLoss, AMeanCrossEntropyIsOverTheValidTargetsOfTheWholeBatch) {
  expect_one_process([](const Tensors& y, const Tensors& t) { return token_loss(y[0], t[0]); });
  expect_one_process(
      [](const Tensors& y, const Tensors& t) { return functional::cross_entropy(y[0].transpose(1, 2), t[0]); });
  expect_one_process([](const Tensors& y, const Tensors& t) {
    return at::nll_loss(y[0].log_softmax(-1).flatten(0, 1), t[0].flatten());
  });
}

TEST(PipelineLoss, TakesClassWeightsSmoothingAndAnyIgnoredClass) {
  const auto options =
      functional::CrossEntropyFuncOptions().ignore_index(3).label_smoothing(0.1).weight(random({kClasses}, 9).exp());
  expect_one_process([&](const Tensors& y, const Tensors& t) { return token_loss(y[0], t[0], options); }, 3);
}

TEST(PipelineLoss, FindsLabelsThatAreShiftedReorderedOrFiltered) {
  expect_one_process(
      [](const Tensors& y, const Tensors& t) { return token_loss(y[0].slice(1, 0, -1), t[0].slice(1, 1)); });
  expect_one_process([](const Tensors& y, const Tensors& t) { return token_loss(y[0].transpose(0, 1), t[0].t()); });
  expect_one_process([](const Tensors& y, const Tensors& t) {
    const at::Tensor valid = t[0] != -100;
    return token_loss(y[0].index({valid}), t[0].index({valid}));
  });
}

TEST(PipelineLoss, EachTermOfASumKeepsItsOwnDivisor) {
  expect_one_process([](const Tensors& y, const Tensors& t) {
    return token_loss(y[0], t[0]) + token_loss(-y[0], t[1]) + token_loss(y[0], (t[1] + 1) % kClasses) +
           functional::cross_entropy(y[0].select(1, 0), at::full_like(y[0].select(1, 0), 0.1)) + y[0].square().mean();
  });
}

/// Two MLPs, each of which adds the mean cross-entropy of its own output to the loss.
Layers classifiers(const std::function<at::Tensor(const at::Tensor& labels)>& relabel = std::identity()) {
  Layers layers = MlpStack(2)->as_layers();
  for (Layer& layer : layers) {
    layer.read("labels").add_loss().wrap([relabel](const Layer::Forward& mlp) {
      return [mlp, relabel](const Tensors& x) {
        const at::Tensor logits = mlp({x[0]})[0];
        return Tensors{logits, token_loss(logits, relabel(x[1]))};
      };
    });
  }
  return layers;
}

TEST(PipelineLoss, AMeanCrossEntropyInALayerIsOverTheWholeBatch) {
  on_ranks(2, [](const Group& world) {
    const Batch labelled = labelled_batch(-100, 0);
    const Batch batch = {.inputs = labelled.inputs, .named = {{"labels", labelled.targets[0]}}};
    const Layers reference = classifiers();
    const at::Tensor loss = forward(reference, batch.inputs, NamedTensors(batch.named))[1];
    loss.backward();
    for (const Recompute mode : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      Pipeline pipeline(balance(classifiers(), 2), "ZB-H1", 3, world);
      recompute(pipeline.layers(), mode);
      EXPECT_TRUE(close(pipeline.evaluate(batch).loss, loss));
      EXPECT_TRUE(close(pipeline.step(batch).loss, loss));
      expect_gradients(pipeline.parameters(), parameters(reference), world);
    }

    Pipeline masking({classifiers([](const at::Tensor& labels) { return labels.masked_fill(labels > 4, -100); })},
                     "1F1B", 3, Group());
    EXPECT_THAT([&] { masking.step(batch); }, throws("a cross-entropy in stage 0", "SampleMean"));
  });
}

TEST(PipelineLoss, ATracedModelMayReturnItsOwnMeanCrossEntropy) {
  on_ranks(2, [](const Group& world) {
    const Batch labelled = labelled_batch(-100, 0);
    const Batch batch = {.inputs = {labelled.inputs[0], labelled.targets[0]}};
    const auto with_loss = [](MlpStack net) {
      return Layer::Body(net.ptr(), [net](const Tensors& x) mutable {
        const at::Tensor loss = token_loss(net(x[0]), x[1]);
        pipe_split();
        return Tensors{2 * loss};
      });
    };
    const MlpStack reference(2);
    const at::Tensor loss = with_loss(reference).forward(batch.inputs)[0];
    loss.backward();

    Pipeline pipeline(trace(with_loss(MlpStack(2)), batch.inputs), "1F1B", 3, world,
                      [](const Tensors& y, const Tensors&) { return y[0]; });
    EXPECT_TRUE(close(pipeline.step(batch).loss, loss));
    expect_gradients(pipeline.parameters(), parameters(*reference), world);
  });
}

TEST(PipelineLoss, AMeanWhoseDivisorIsUnknownIsRefused) {
  const auto stepping = [](const Pipeline::Loss& loss) {
    return [loss] { Pipeline({MlpStack(1)->as_layers()}, "1F1B", 3, Group(), loss).step(labelled_batch(-100, 0)); };
  };
  const std::vector<Pipeline::Loss> losses = {
      [](const Tensors& y, const Tensors& t) { return token_loss(y[0], t[1].masked_fill(t[1] > 4, -100)); },
      [](const Tensors& y, const Tensors& t) { return token_loss(y[0].index({t[1] > 4}), t[1].index({t[1] > 4})); },
      [](const Tensors& y, const Tensors& t) {
        const at::Tensor balancing = 1 / (t[1].flatten().bincount({}, kClasses) + 0.01);
        return token_loss(y[0], t[1], functional::CrossEntropyFuncOptions().weight(balancing));
      },
      [](const Tensors& y, const Tensors& t) { return summed_loss(y[0], t[0]) / t[0].ne(-100).sum(); }};
  for (const Pipeline::Loss& loss : losses) EXPECT_THAT(stepping(loss), throws("Batch::targets", "SampleMean"));
}

TEST(PipelineLoss, ASampleMeanIsWeightedBySamplesWhateverItsTargets) {
  expect_one_process([](const Tensors& y, const Tensors& t) { return summed_loss(y[0], t[0]) / t[0].size(0); }, -100,
                     {.loss = StepOptions::Loss::SampleMean});
}

TEST(PipelineLoss, APenaltyOnAnotherRanksParameterIsRefused) {
  const auto train = [](const Group& world) {
    const Layers layers = {Layer::deferred("first", [] { return torch::nn::Linear(kClasses, kClasses); }),
                           Layer("last", torch::nn::Linear(kClasses, kClasses))};
    Pipeline pipeline(balance(layers, 2), "1F1B", 2, world, [&](const Tensors& y, const Tensors&) {
      return y[0].mean() + parameters(layers)[0].tensor().square().sum();
    });
    pipeline.step({labelled_batch(-100, 0).inputs});
  };
  EXPECT_THAT([&] { on_ranks(2, train); }, throws("'first.weight'", "another rank", "Pipeline::parameters()"));
}

}  // namespace
}  // namespace braid::test
