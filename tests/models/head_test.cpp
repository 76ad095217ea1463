#include "tests/models/fixture.h"

namespace braid::test {
namespace {

/// A decoder that ends in logits, after one backward pass with plain operators.
struct PlainDecoder {
  explicit PlainDecoder(const DecoderConfig& config) : layers(with_values(decoder_layers(config))) {
    const ops::PlainScope plain;
    loss = train_on(layers);
  }

  Layers layers;
  at::Tensor loss;
};

TEST(Head, TheLossAndItsGradientsAreThoseOfTheLogits) {
  for (const DecoderConfig& config : kOddDecoders) {
    SCOPED_TRACE(config.family.name);
    const PlainDecoder expected(config);
    const Layers layers = with_values(decoder_layers(config, DecoderOutput::Loss));
    EXPECT_TRUE(close(train_on(layers), expected.loss));
    expect_gradients(parameters(layers), parameters(expected.layers));
  }
}

TEST(Head, UnderTensorParallelismEveryRankHasTheWholeLossWithOrWithoutAHook) {
  for (const DecoderConfig& config : kOddDecoders) {
    const PlainDecoder expected(config);
    const Parameters reference = parameters(expected.layers);
    on_ranks(3, [&](const Group& world) {
      for (const bool hooked : {false, true}) {
        SCOPED_TRACE(fmt::format("{}, hooked: {}", config.family.name, hooked));
        const Layers layers = decoder_layers(config, DecoderOutput::Loss);
        parallelize(layers, world, decoder_plan(config, /*sequence_parallel=*/!hooked));
        with_values(layers);
        int64_t classes_seen = 0;
        if (hooked) {
          hookable(layers, "lm_head").add_hook([&](const Hookable::Forward& inner, Tensors inputs) {
            Tensors logits = inner(std::move(inputs));
            classes_seen = logits[0].size(-1);
            return logits;
          });
        }
        EXPECT_TRUE(close(train_on(layers), expected.loss));
        expect_gradients(parameters(layers), reference);
        EXPECT_EQ(classes_seen, hooked ? even_part(config.vocab_size, world.rank(), 3).length : 0);
      }
    });
  }
}

TEST(Head, RefusesToComputeTheLossOfRowsThatAnotherStyleHasCut) {
  on_ranks(2, [](const Group& world) {
    const Layers layers = decoder_layers(kOddLlama, DecoderOutput::Loss);
    parallelize(layers, world, {{"lm_head", Colwise()}});
    EXPECT_THAT([&] { train_on(with_values(layers)); }, throws("lm_head", "LossParallel"));
  });
}

}  // namespace
}  // namespace braid::test
