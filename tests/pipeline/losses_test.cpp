#include <braid/pipeline/pipeline.h>

#include "tests/support/errors.h"
#include "tests/support/mlp.h"
#include "tests/support/parity.h"
#include "tests/support/ranks.h"

#include <torch/nn/functional/loss.h>

namespace braid::test {
namespace {

namespace F = torch::nn::functional;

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
                      const F::CrossEntropyFuncOptions& options = {}) {
  return F::cross_entropy(logits.reshape({-1, kClasses}), labels.reshape(-1), options);
}

void expect_one_process(const Pipeline::Loss& loss_of, int64_t ignored = -100) {
  on_ranks(2, [&](const Group& world) {
    MlpStack reference(2);
    Pipeline pipeline(balance(MlpStack(2)->as_layers(), 2), "ZB-H1", 3, world, loss_of);
    for (const uint64_t seed : {0, 10}) {
      const Batch batch = labelled_batch(ignored, seed);
      const at::Tensor loss = loss_of({reference(batch.inputs[0])}, batch.targets);
      loss.backward();
      EXPECT_TRUE(close(pipeline.evaluate(batch).loss, loss));
      EXPECT_TRUE(close(pipeline.step(batch).loss, loss));
      expect_gradients(pipeline.parameters(), parameters(*reference), world);
    }
  });
}

TEST(PipelineLoss, AMeanCrossEntropyIsOverTheValidTargetsOfTheWholeBatch) {
  expect_one_process([](const Tensors& y, const Tensors& t) { return token_loss(y[0], t[0]); });
  expect_one_process([](const Tensors& y, const Tensors& t) { return F::cross_entropy(y[0].transpose(1, 2), t[0]); });
  expect_one_process([](const Tensors& y, const Tensors& t) {
    return at::nll_loss(y[0].log_softmax(-1).flatten(0, 1), t[0].flatten());
  });
}

TEST(PipelineLoss, TakesClassWeightsSmoothingAndAnyIgnoredClass) {
  const auto options =
      F::CrossEntropyFuncOptions().ignore_index(3).label_smoothing(0.1).weight(random({kClasses}, 9).exp());
  expect_one_process([&](const Tensors& y, const Tensors& t) { return token_loss(y[0], t[0], options); }, 3);
}

TEST(PipelineLoss, FindsLabelsThatAreShiftedOrReordered) {
  expect_one_process(
      [](const Tensors& y, const Tensors& t) { return token_loss(y[0].slice(1, 0, -1), t[0].slice(1, 1)); });
  expect_one_process([](const Tensors& y, const Tensors& t) { return token_loss(y[0].transpose(0, 1), t[0].t()); });
}

TEST(PipelineLoss, EachTermOfASumKeepsItsOwnDivisor) {
  expect_one_process([](const Tensors& y, const Tensors& t) {
    return token_loss(y[0], t[0]) + token_loss(-y[0], t[1]) + token_loss(y[0], (t[1] + 1) % kClasses) +
           F::cross_entropy(y[0].select(1, 0), at::full_like(y[0].select(1, 0), 0.1)) + y[0].square().mean();
  });
}

TEST(PipelineLoss, TargetsThatTheLossFunctionMasksItselfAreRefused) {
  Pipeline pipeline({MlpStack(1)->as_layers()}, "1F1B", 3, Group(), [](const Tensors& y, const Tensors& t) {
    return token_loss(y[0], t[1].masked_fill(t[1] > 4, -100));
  });
  EXPECT_THAT([&] { pipeline.step(labelled_batch(-100, 0)); }, throws("Batch::targets", "StepOptions::loss"));
}

TEST(PipelineLoss, APenaltyOnAnotherRanksParameterIsRefused) {
  const auto train = [](const Group& world) {
    const MlpStack model(2);
    Pipeline pipeline(balance(model->as_layers(), 2), "1F1B", 2, world, [&](const Tensors& y, const Tensors&) {
      return y[0].mean() + model->named_parameters()["layers.0.up.weight"].square().sum();
    });
    pipeline.step(labelled_batch(-100, 0));
  };
  EXPECT_THAT([&] { on_ranks(2, train); }, throws("'layers.0.up.weight'", "another rank", "Pipeline::parameters()"));
}

}  // namespace
}  // namespace braid::test
