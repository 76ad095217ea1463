// Rows of packed records, against those records run alone.

#include <braid/models/decoding.h>
#include <braid/nn/device.h>
#include <braid/nn/recompute.h>
#include <braid/nn/sequence.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/split.h>
#include <braid/pipeline/tracer.h>

#include "tests/mock/ranks.h"
#include "tests/models/fixture.h"

#include <c10/util/ScopeExit.h>

namespace braid::test {
namespace {

using RecordLengths = std::vector<std::vector<int64_t>>;

/// Records that end inside and at the edges of the kernel's tiles, a row of one record, and a row of padding.
const RecordLengths kRecordLengths = {{70, 1, 16, 9}, {3, 64, 20}, {99}, {}};
constexpr int64_t kPackedLength = 99;

/// Rows that hold records of the given lengths, and then padding.
Batch packed_batch(const RecordLengths& lengths = kRecordLengths, int64_t row_length = kPackedLength) {
  const at::Tensor tokens = some_tokens(std::ssize(lengths), row_length, 1);
  Batch batch{.inputs = {tokens}, .named = {{kTargets, named_inputs(tokens).at(kTargets)}}};
  const at::Tensor positions = batch.named[kPositions] = at::zeros_like(tokens);
  for (int64_t row = 0; row < std::ssize(lengths); ++row) {
    int64_t first = 0;
    for (const int64_t length : lengths[row]) {
      positions[row].narrow(0, first, length).copy_(at::arange(length));
      first += length;
    }
    batch.named[kTargets][row].slice(0, first).fill_(ops::kIgnoreIndex);
  }
  return batch;
}

at::Tensor packed_step(const Layers& layers, Batch batch) {
  forward(layers, batch.inputs, batch.named);
  batch.named.at(kAddedLoss).backward();
  return batch.named.at(kAddedLoss).detach();
}

/// The loss and the gradients of the records of `packed_batch`, each run alone on plain operators.
struct RecordsAlone {
  explicit RecordsAlone(const DecoderConfig& config, const RecordLengths& lengths = kRecordLengths,
                        int64_t row_length = kPackedLength)
      : layers(with_values(decoder_layers(config))) {
    const ops::PlainScope plain;
    const Batch batch = packed_batch(lengths, row_length);
    for (int64_t row = 0; row < std::ssize(lengths); ++row) {
      for (int64_t first = 0; const int64_t length : lengths[row]) {
        const auto record = [&](const at::Tensor& all) { return all[row].narrow(0, first, length); };
        const at::Tensor logits = forward(layers, {record(batch.inputs[0]).unsqueeze(0)})[0][0];
        loss = loss + at::cross_entropy_loss(logits, record(batch.named.at(kTargets)), {}, at::Reduction::Sum);
        first += length;
      }
    }
    loss.backward();
  }

  Layers layers;
  at::Tensor loss = at::zeros({});
};

Layers loss_model(const DecoderConfig& config) { return with_values(decoder_layers(config, DecoderOutput::Loss)); }

/// LongRoPE, whose frequencies differ between the short and the long records of one row.
DecoderConfig long_rope_llama() {
  DecoderConfig config = kOddLlama;
  config.rope_scaling = RopeScaling{.type = RopeScaling::Type::LongRope,
                                    .original_seq_len = 16,
                                    .short_factor = {1, 1.5, 2},
                                    .long_factor = {3, 5, 9}};
  return config;
}

/// A mask of dropout belongs to a place in a row, so a record alone would get another.
std::vector<DecoderConfig> decoders_without_dropout() {
  std::vector<DecoderConfig> configs = kOddDecoders;
  configs.push_back(long_rope_llama());
  for (DecoderConfig& config : configs)
    config.embedding_dropout = config.attention_dropout = config.residual_dropout = 0;
  return configs;
}

TEST(Packing, ARowHasTheLossAndGradientsOfItsRecordsAlone) {
  for (const DecoderConfig& config : decoders_without_dropout()) {
    const RecordsAlone expected(config);
    for (const std::string way : {"fused", "plain", "selective", "full", "hooked"}) {
      SCOPED_TRACE(fmt::format("{}, {}", config.family.name, way));
      const Layers layers = loss_model(config);
      std::optional<ops::PlainScope> plain;
      if (way == "plain") plain.emplace();
      if (way == "selective" || way == "full")
        recompute(layers, way == "full" ? Recompute::Full : Recompute::Selective);
      if (way == "hooked") {
        const Family::Names& names = config.family.names;
        hookable(layers, fmt::format("{}.0.{}.core_attention", names.blocks, names.attention))
            .add_hook([](const Hookable::Forward& inner, const Tensors& x) { return inner({x[0], x[1], x[2], x[3]}); });
      }
      EXPECT_TRUE(close(packed_step(layers, packed_batch()), expected.loss));
      expect_gradients(parameters(layers), parameters(expected.layers));
    }
  }
}

TEST(Packing, ARowMayBeLongerThanTheLearnedPositionsAndThanAChunkOfQueries) {
  const DecoderConfig config = decoders_without_dropout()[1];
  const RecordLengths lengths = {{100, 90, 100, 5}, {60, 100, 80, 30, 30}};
  const RecordsAlone expected(config, lengths, 300);
  for (const bool is_plain : {false, true}) {
    std::optional<ops::PlainScope> plain;
    if (is_plain) plain.emplace();
    const Layers layers = loss_model(config);
    EXPECT_TRUE(close(packed_step(layers, packed_batch(lengths, 300)), expected.loss));
    expect_gradients(parameters(layers), parameters(expected.layers));
  }
}

TEST(Packing, DropoutHasThePlainFormsMasks) {
  Batch batch = packed_batch();
  batch.named[kSampleKeys] = sample_keys(1, 0, std::ssize(kRecordLengths));
  for (const DecoderConfig& config : {kOddGpt2, kOddBiased}) {
    const Layers fused = loss_model(config);
    const Layers reference = loss_model(config);
    const at::Tensor loss = packed_step(fused, batch);
    const ops::PlainScope plain;
    EXPECT_TRUE(close(loss, packed_step(reference, batch)));
    expect_gradients(parameters(fused), parameters(reference));
  }
}

TEST(Packing, OneModelTakesOtherPositionsInTheSameTensor) {
  const Layers layers = loss_model(kOddLlama);
  const Batch batch = packed_batch({{40, 59}});
  packed_step(layers, batch);
  batch.named.at(kPositions).copy_(packed_batch({{90, 9}}).named.at(kPositions));
  EXPECT_TRUE(close(packed_step(layers, batch), RecordsAlone(kOddLlama, {{90, 9}}).loss));
}

TEST(Packing, GivesTheSameBitsWithAnyNumberOfThreads) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] {
    at::set_num_threads(threads);
    ops::set_reproducible(false);
  });
  ops::set_reproducible(true);
  std::vector<Layers> models;
  for (const int threads : {1, 4}) {
    at::set_num_threads(threads);
    packed_step(models.emplace_back(loss_model(kOddLlama)), packed_batch({{90, 5}}));
  }
  expect_gradients(parameters(models[0]), parameters(models[1]), 0);
}

TEST(Packing, WorksUnderTensorParallelism) {
  for (const DecoderConfig& config : decoders_without_dropout()) {
    const RecordsAlone expected(config);
    const Parameters reference = parameters(expected.layers);
    on_ranks(4, [&](const Group& world) {
      SCOPED_TRACE(config.family.name);
      const Layers layers = decoder_layers(config, DecoderOutput::Loss);
      parallelize(layers, world, decoder_plan(config));
      EXPECT_TRUE(close(packed_step(with_values(layers), packed_batch()), expected.loss));
      expect_gradients(parameters(layers), reference);
    });
  }
}

/// The layers of a trace, whose example has other records than the batch.
Layers traced_with_positions(const Layers& layers) {
  const auto run = [layers](const Tensors& x) {
    return forward(layers, {x[0]}, {{kTargets, x[1]}, {kPositions, x[2]}});
  };
  const at::Tensor zeros = at::zeros({1, kPackedLength}, at::kLong);
  std::vector<std::string> names;
  for (const Layer& layer : layers) names.push_back(layer.name());
  Layers traced = trace_layers({std::make_shared<Sequence>(layers), run}, {zeros, zeros.clone(), zeros.clone()}, names,
                               {.retrace = false});
  traced.front().read(kTargets).read(kPositions);
  traced.back().add_loss();
  return traced;
}

TEST(Packing, WorksInAPipelineOfLayersOrOfATrace) {
  for (const DecoderConfig& config : decoders_without_dropout()) {
    const RecordsAlone expected(config);
    const Parameters reference = parameters(expected.layers);
    on_ranks(2, [&](const Group& world) {
      for (const bool traced : {false, true}) {
        SCOPED_TRACE(fmt::format("{}, traced: {}", config.family.name, traced));
        const Layers layers = traced ? traced_with_positions(loss_model(config)) : loss_model(config);
        Pipeline pipeline(split(layers, {fmt::format("{}.1", config.family.names.blocks)}), "ZB-H1", 4, world);
        const StepResult result = pipeline.step(packed_batch(), {.loss = StepOptions::Loss::Sum});
        EXPECT_TRUE(close(result.loss.to(at::kFloat), expected.loss));
        expect_gradients(pipeline.parameters(), reference, world);
      }
    });
  }
}

TEST(Packing, AGpuHasTheSameResultsAndItsHostDoesNotWait) {
  std::vector<DecoderConfig> configs = decoders_without_dropout();
  DecoderConfig& flash = configs.emplace_back(kOddLlama);
  flash.head_dim = 8;
  flash.sliding_window = 30;
  for (const DecoderConfig& config : configs) {
    const RecordsAlone expected(config);
    const bool uses_flash = &config == &flash;
    on_mock(1, [&](const Group& world) {
      SCOPED_TRACE(config.family.name);
      ops::check_gpu_kernels(world.device());
      const Layers layers = loss_model(config);
      to_device(layers, world.device());
      for (const Layer& layer : layers) layer.module().to(uses_flash ? at::kBFloat16 : at::kFloat);
      Batch batch = packed_batch();
      for (at::Tensor* tensor : {&batch.inputs.front(), &batch.named[kTargets]}) *tensor = tensor->to(world.device());
      // The first forward pass copies the RoPE tables.
      forward(layers, batch.inputs, NamedTensors(batch.named));
      batch.named[kPositions] = batch.named[kPositions].flip(0);
      forward(layers, batch.inputs, NamedTensors(batch.named));
      batch.named[kPositions] = batch.named[kPositions].flip(0);

      mock::take_timeline(0);
      const at::Tensor loss = packed_step(layers, batch);
      const auto [launches, host_waits] = mock::take_timeline(0);
      EXPECT_THAT(host_waits, ::testing::IsEmpty());
      if (uses_flash) {
        EXPECT_EQ(std::ranges::count(launches, "aten::_flash_attention_forward", &mock::Launch::name), 2);
      }
      const double tolerance = uses_flash ? 3e-2 : 1e-5;
      EXPECT_TRUE(close(loss.cpu(), expected.loss, tolerance));
      const Parameters reference = parameters(expected.layers);
      for (size_t i = 0; const Parameter& parameter : parameters(layers)) {
        const at::Tensor wanted = reference.at(i++).tensor().grad();
        ASSERT_EQ(parameter.tensor().grad().defined(), wanted.defined()) << parameter.name();
        if (!wanted.defined()) continue;
        EXPECT_TRUE(close(parameter.tensor().grad().cpu(), wanted, tolerance)) << parameter.name();
      }
    });
  }
}

TEST(Packing, RefusesPositionsThatMarkNoRecords) {
  const auto with = [](const at::Tensor& positions, const DecoderConfig& config = kOddLlama) {
    return [=] { forward(with_values(decoder_layers(config)), {some_tokens(1, 4, 1)}, {{kPositions, positions}}); };
  };
  const auto row = [](const std::vector<int64_t>& values) { return at::tensor(values).unsqueeze(0); };
  EXPECT_THAT(with(row({0, 1, 3, 0})), throws("token 2 of row 0", "position 3", "count up from 0"));
  EXPECT_THAT(with(row({1, 2, 3, 4})), throws("token 0 of row 0", "position 1"));
  EXPECT_THAT(with(row({0, -1, 0, 1})), throws("position -1"));
  EXPECT_THAT(with(row({0, 1, 2})), throws("positions", "[1, 4]"));
  EXPECT_THAT(with(at::zeros({1, 4})), throws("positions", "Long", "Float"));
  DecoderConfig gpt2 = decoders_without_dropout()[1];
  gpt2.max_positions = 3;
  EXPECT_THAT(with(row({0, 1, 2, 3}), gpt2), throws("record of 4 tokens", "only 3 positions"));
  const Decoding decoding;
  EXPECT_THAT(with(row({0, 1, 0, 1})), throws("Decoding", "kPositions"));
}

}  // namespace
}  // namespace braid::test
