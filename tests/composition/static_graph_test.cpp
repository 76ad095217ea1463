#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/ranks.h"

namespace braid::test {
namespace {

TEST(StaticGraph, LaterStepsSendNoShapesAndStepsWithoutTheOptionMayDiffer) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
    const Layers plain = tied_model(2);
    Pipeline pipeline(balance(tied_model(2), 2), "1F1B", 2, mesh["pp"], squared_error);
    const DataParallel replicas(pipeline.layers(), mesh["dp"]);
    std::vector<int64_t> sends;
    for (const int64_t samples : {8, 8, 12, 8}) {
      const Batch batch = random_batch(sends.size(), samples);
      const CommCounter counter;
      pipeline.step(part_of(batch, mesh["dp"]), {.static_graph = samples == 8});
      sends.push_back(counter.count("pp", Operation::Send));
      loss_of(plain, batch).backward();
      expect_same_gradients(pipeline.parameters(), parameters(plain), world);
    }
    EXPECT_THAT(sends, ::testing::ElementsAre(4, 2, 4, 2));
  });
}

TEST(StaticGraph, OtherShapesAreRefused) {
  const auto between_stages = [](const Group& world) {
    Pipeline pipeline(balance(MlpStack(2)->as_layers(), 2), "1F1B", 2, world, squared_error);
    for (const int64_t samples : {8, 6}) pipeline.step(random_batch(0, samples), {.static_graph = true});
  };
  EXPECT_THAT([&] { on_ranks(2, between_stages); }, throws("static_graph", "the tensors for rank 1 of 'world'"));

  const auto of_shards = [](const Group& world) {
    const auto gather = [world](const Tensors& x) {
      return Tensors{redistribute(x[0], sharded(0), kReplicated, world)};
    };
    Pipeline pipeline({{Layer("gather", {nullptr, gather})}}, "1F1B", 1, Group());
    for (const int64_t rows : {2, 2 + world.rank()}) pipeline.evaluate({{at::ones({rows})}}, {.static_graph = true});
  };
  EXPECT_THAT([&] { on_ranks(2, of_shards); }, throws("static_graph", "the lengths of the shards on 'world'"));
}

TEST(StaticGraph, AParameterThatStartsToGetAGradientIsRefused) {
  const auto train = [](const Group& world) {
    torch::nn::Linear sometimes(kWidth, kWidth);
    bool used = false;
    const Layer layer("sometimes", {sometimes.ptr(), [&](const Tensors& x) {
                                      return Tensors{used ? sometimes(x[0]) : x[0] + sometimes->bias};
                                    }});
    Pipeline pipeline({{layer}}, "1F1B", 1, Group(), squared_error);
    const DataParallel replicas(pipeline.layers(), world);
    for (int step = 0; step < 3; ++step) {
      used = step == 2 && world.rank() == 1;
      pipeline.step(random_batch(step), {.static_graph = true});
    }
  };
  EXPECT_THAT([&] { on_ranks(2, train); }, throws("static_graph", "the gradients for 'world'"));
}

}  // namespace
}  // namespace braid::test
