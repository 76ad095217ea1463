// Any layer can add to the loss.

#include <braid/braid.h>

#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

namespace braid::test {
namespace {

/// Four MLPs, of which the first and the third add a penalty on their outputs to the loss.
Layers penalised_model() {
  Layers layers = MlpStack(4)->as_layers();
  for (const int i : {0, 2}) {
    layers[i].add_loss().wrap([](const Layer::Forward& mlp) {
      return [mlp](Tensors x) {
        const at::Tensor output = mlp(std::move(x))[0];
        return Tensors{output, output.sin().mean()};
      };
    });
  }
  return layers;
}

TEST(AddedLoss, CountsOnceOnEveryAxisAndInEverySchedule) {
  on_ranks(8, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}, {"tp", 2}});
    const Batch batch = random_batch(0, /*samples=*/10);
    const Layers reference = MlpStack(4)->as_layers();
    at::Tensor expected = loss_of(reference, batch);
    for (const int count : {1, 3})
      expected += forward({reference.begin(), reference.begin() + count}, batch.inputs)[0].sin().mean();
    expected.backward();

    for (const auto& [schedule, stages] :
         {std::pair("1F1B", 2), {"ZB-H1", 2}, {"Interleaved1F1B", 4}, {"ZBVZeroBubble", 4}}) {
      for (const Recompute mode : {Recompute::None, Recompute::Full}) {
        SCOPED_TRACE(schedule);
        const Layers layers = penalised_model();
        parallelize(layers, mesh["tp"], mlp_plan());
        Pipeline pipeline(balance(layers, stages), schedule, 2, mesh["pp"], squared_error);
        recompute(pipeline.layers(), mode);
        fully_shard(pipeline.layers(), mesh["dp"]);
        const at::Tensor loss = pipeline.step(part_of(batch, mesh["dp"])).loss;
        mesh["dp"].all_reduce(loss, Reduce::Mean).wait();
        EXPECT_TRUE(close(loss, expected));
        expect_same_gradients(pipeline.parameters(), parameters(reference), world);
      }
    }
  });
}

TEST(AddedLoss, IsOneMoreOutputOfForwardAndNeedsNoLossFunction) {
  on_ranks(2, [](const Group& world) {
    const Layers reference = penalised_model();
    const Tensors outputs = forward(reference, random_batch(0).inputs);
    ASSERT_EQ(outputs.size(), 2);
    outputs[1].backward();

    Pipeline pipeline(split(penalised_model(), {"layers.3"}), "1F1B", 2, world);
    EXPECT_TRUE(close(pipeline.step(random_batch(0)).loss, outputs[1]));
    expect_gradients(pipeline.parameters(), parameters(reference), world);

    const Layers parallel = penalised_model();
    parallelize(parallel, world, mlp_plan());
    forward(parallel, random_batch(0).inputs)[1].backward();
    expect_same_gradients(parameters(parallel), parameters(reference), world);
  });
}

TEST(AddedLoss, MustBeOneNumber) {
  Layers layers = MlpStack(1)->as_layers();
  layers[0].add_loss();
  EXPECT_THAT([&] { forward(layers, random_batch(0).inputs); }, throws("'layers.0' adds to the loss", "one number"));
}

}  // namespace
}  // namespace braid::test
