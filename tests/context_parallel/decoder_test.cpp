// The decoder under context parallelism, against one process on plain operators.

#include "tests/context_parallel/fixture.h"

#include <random>

namespace braid::test {
namespace {

/// LongRoPE, whose frequencies change with the length of the whole sequence or record.
DecoderConfig long_rope_llama() {
  DecoderConfig config = kOddLlama;
  config.rope_scaling = RopeScaling{.type = RopeScaling::Type::LongRope,
                                    .original_seq_len = 12,
                                    .short_factor = {1, 1.1, 1.2},
                                    .long_factor = {2, 3, 4}};
  return config;
}

at::Tensor random_positions(int64_t batch, int64_t length, uint64_t seed) {
  const at::Tensor indices = at::arange(length).expand({batch, length});
  return indices - std::get<0>((indices * (random({batch, length}, seed) > 1.3)).cummax(1));
}

Batch batch_of(int64_t samples, int64_t length, bool packed, uint64_t seed) {
  const at::Tensor tokens = some_tokens(samples, length, seed);
  Batch batch{.inputs = {tokens}, .named = named_inputs(tokens)};
  if (packed) batch.named[kPositions] = random_positions(samples, length, seed);
  return batch;
}

/// Runs forward and backward in one process on plain operators, and returns the sum of the losses.
at::Tensor plain_loss(const Layers& layers, const Batch& batch) {
  const ops::PlainScope plain;
  const at::Tensor loss = forward(layers, batch.inputs, NamedTensors(batch.named)).back();
  loss.backward();
  return loss.detach().to(at::kDouble);
}

Layers loss_layers(const DecoderConfig& config, bool lora = false) {
  const Layers layers = decoder_layers(config, DecoderOutput::Loss);
  if (lora) add_lora(layers, {.rank = 2, .dropout = 0.3});
  return with_values(layers);
}

TEST(ContextParallelDecoder, EqualsOneProcessAtAnyLength) {
  std::vector<DecoderConfig> configs = kOddDecoders;
  configs.push_back(long_rope_llama());
  std::mt19937 generator(1);
  for (size_t trial = 0; trial < 3 * configs.size(); ++trial) {
    const DecoderConfig& config = configs[trial % configs.size()];
    const int ranks = 2 + static_cast<int>(generator() % 3);
    const bool packed = trial / configs.size() == 1;
    const int recomputes = static_cast<int>(generator() % 3);
    // The first length leaves ranks without a token, and the later ones follow in the same model.
    const std::vector<int64_t> lengths = {1 + static_cast<int64_t>(generator() % 3),
                                          5 + static_cast<int64_t>(generator() % 90)};
    SCOPED_TRACE(fmt::format("trial {}: {} ranks, lengths {}", trial, ranks, lengths));
    const Layers reference = loss_layers(config);
    Tensors losses;
    for (const int64_t length : lengths) losses.push_back(plain_loss(reference, batch_of(2, length, packed, trial)));

    on_ranks(ranks, [&](const Group& world) {
      const Layers layers = loss_layers(config);
      parallelize(layers, world, decoder_context_plan(config));
      for (const Layer& layer : layers) {
        if (recomputes > 0 && !layer.adds_loss())
          recompute(layer, recomputes == 1 ? Recompute::Selective : Recompute::Full);
      }
      sum_gradients(layers, world);
      for (size_t i = 0; i < lengths.size(); ++i) {
        Batch batch = batch_of(2, lengths[i], packed, trial);
        const at::Tensor loss = forward(layers, batch.inputs, std::move(batch.named)).back();
        loss.backward();
        EXPECT_TRUE(close(summed(loss, world), losses[i]));
      }
      expect_gradients(parameters(layers), parameters(reference), 2e-5);
    });
  }
}

TEST(ContextParallelDecoder, ComposesWithTensorAndPipelineParallelismAndLora) {
  for (const auto& [config, lora] : {std::pair(kOddGpt2, false), {kOddOlmo, true}, {kOddGemma, true}}) {
    const std::vector<Batch> microbatches = {batch_of(2, 21, false, 1), batch_of(1, 3, true, 2),
                                             batch_of(1, 38, true, 3)};
    const Layers reference = loss_layers(config, lora);
    at::Tensor loss = at::zeros({}, at::kDouble);
    for (const Batch& batch : microbatches) loss += plain_loss(reference, batch);

    on_ranks(8, [&, &config = config, lora = lora](const Group& world) {
      const Mesh mesh(world, {{"pp", 2}, {"cp", 2}, {"tp", 2}});
      const Layers layers = loss_layers(config, lora);
      parallelize(layers, mesh["tp"], decoder_plan(config));
      parallelize(layers, mesh["cp"], decoder_context_plan(config));
      Pipeline pipeline(split(layers, {layers[layers.size() - 3].name()}), "ZB-H1", 3, mesh["pp"]);
      if (lora) recompute(pipeline.layers()[mesh["pp"].rank() == 0 ? 1 : 0], Recompute::Selective);
      sum_gradients(pipeline.layers(), mesh["cp"]);
      const StepOptions options{.loss = StepOptions::Loss::Sum};
      EXPECT_TRUE(close(summed(pipeline.evaluate_microbatches(microbatches, options).loss, mesh["cp"]), loss));
      EXPECT_TRUE(close(summed(pipeline.step_microbatches(microbatches, options).loss, mesh["cp"]), loss));
      expect_gradients(pipeline.parameters(), parameters(reference), mesh["pp"], 5e-5);
    });
  }
}

TEST(ContextParallelDecoder, ReturnsTheLogitsOfItsShard) {
  const at::Tensor tokens = some_tokens(2, 19, 1);
  const at::Tensor expected = forward(with_values(decoder_layers(kOddGemma)), {tokens})[0];
  on_ranks(3, [&](const Group& world) {
    const Layers layers = with_values(decoder_layers(kOddGemma));
    parallelize(layers, world, decoder_context_plan(kOddGemma));
    const at::InferenceMode inference;
    const Tensors outputs = forward(layers, {tokens});
    ASSERT_EQ(outputs.size(), 1);
    EXPECT_TRUE(close(outputs[0], shard_sequence(expected.detach(), world)));
    EXPECT_TRUE(close(gather_sequence(outputs[0], world), expected.detach()));
  });
}

}  // namespace
}  // namespace braid::test
