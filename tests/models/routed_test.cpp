#include "tests/models/routed_fixture.h"

namespace braid::test {
namespace {

TEST(RoutedBlock, TensorParallelismGivesTheGradientsAndCountsOfOneProcess) {
  for (const int ranks : {2, 3}) {
    on_ranks(ranks, [&](const Group& world) {
      for (const DecoderConfig& config : kOddMixtures) {
        const Layers reference = with_values(decoder_layers(config, DecoderOutput::Loss));
        const at::Tensor expected = [&] {
          const ops::PlainScope plain;
          return train_on(reference);
        }();
        for (const bool sequence_parallel : {false, true}) {
          const Layers layers = decoder_layers(config, DecoderOutput::Loss);
          parallelize(layers, world, decoder_plan(config, sequence_parallel));
          const RoutingLog log;
          EXPECT_TRUE(close(train_on(with_values(layers)), expected));
          expect_gradients(parameters(layers), parameters(reference));
          EXPECT_EQ(log.routers().at("layers.1.mlp.gate").counts().sum().item<double>(),
                    3 * 21 * config.experts->routing.active);
        }
      }
    });
  }
}

}  // namespace
}  // namespace braid::test
