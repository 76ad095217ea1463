#include <braid/nn/recompute.h>

#include "tests/models/routed_fixture.h"

#include <c10/core/Allocator.h>

namespace braid::test {
namespace {

std::vector<DecoderConfig> dense_and_routed() {
  std::vector<DecoderConfig> all = kOddDecoders;
  all.insert(all.end(), kOddMixtures.begin(), kOddMixtures.end());
  return all;
}

double local_elements(const Parameters& parameters) {
  double count = 0;
  for (const Parameter& parameter : parameters) count += static_cast<double>(parameter.local().numel());
  return count;
}

Layers with_blocks_in_parts(const Layers& layers) {
  Layers all;
  for (const Layer& layer : layers) {
    if (layer.parts().empty()) all.push_back(layer);
    all.insert(all.end(), layer.parts().begin(), layer.parts().end());
  }
  return all;
}

std::map<std::string, double> reported_parameters(const DecoderConfig& config, int64_t tp) {
  std::map<std::string, double> counts;
  for (const LayerKind& kind : decoder_costs(config)) {
    for (const std::string& name : kind.layers) counts[name] = kind.cost({.tp = tp}).parameters;
  }
  return counts;
}

/// Hears of every tensor's memory on this thread, through LibTorch's interface for profilers.
struct HeldBytes : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*pointer*/, int64_t change, size_t /*held*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    bytes += change;
  }
  bool memoryProfilingEnabled() const override { return true; }

  std::atomic<int64_t> bytes = 0;
};

/// Returns the floats that `layer` keeps for each token after forward, with its input and without its output.
double measure_kept(const Layer& layer, const DecoderConfig& config, int64_t samples) {
  NamedTensors named = named_inputs(some_tokens(samples, config.seq_len, 1));
  named[kTargets].clamp_min_(0);  // The costs are those of a batch in which every target counts.
  const auto run = [&] {
    const at::Tensor leaf = at::ones({}).requires_grad_();
    const Tensors outputs = forward({layer}, {leaf.expand({samples, config.seq_len, config.dim}).clone()}, named);
    const at::Tensor sum = outputs.empty() ? at::zeros({}) : outputs[0].sum();
    return layer.adds_loss() ? sum + named.extract(kAddedLoss).mapped() : sum;
  };
  run();  // The first forward makes the RoPE table.
  const auto held = std::make_shared<HeldBytes>();
  const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, held);
  const at::Tensor graph = run();
  return static_cast<double>(held->bytes) / 4 / static_cast<double>(samples * config.seq_len);
}

TEST(Costs, ABlockKeepsWhatItReportsUnderEachKindOfRecomputation) {
  for (DecoderConfig config : dense_and_routed()) {
    config.seq_len = 64;
    for (const Recompute mode : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      double reported = 0;
      const Layer block = decoder_layers(config).end()[-3];
      for (const LayerKind& kind : decoder_costs(config)) {
        if (kind.layers.back().starts_with(block.name()))
          reported += kind.cost({.seq_len = 64, .microbatch = 4}).kept.at(static_cast<size_t>(mode));
      }
      recompute(block, mode);
      with_values({block});
      EXPECT_NEAR(measure_kept(block, config, 4), reported, 0.02 * reported)
          << config.family.name << " in mode " << static_cast<int>(mode);
    }
  }
}

TEST(Costs, TheHeadKeepsWhatItReportsInOneChunkOrMany) {
  const DecoderConfig config{.vocab_size = 100000, .dim = 8, .layers = 1, .heads = 2, .ffn_dim = 8, .seq_len = 50};
  const Layer head = with_values({decoder_layers(config, DecoderOutput::Loss).back()})[0];
  for (const bool trains : {true, false}) {
    head.parameters().at(0).tensor().requires_grad_(trains);
    for (const int64_t samples : {1, 2, 30}) {
      const CostSettings settings{.seq_len = 50, .microbatch = samples, .trains_weights = trains};
      const double reported = decoder_costs(config).back().cost(settings).kept[0];
      EXPECT_NEAR(measure_kept(head, config, samples), reported, 0.01 * reported) << samples << ", trains: " << trains;
    }
  }
}

TEST(Costs, EachLayerReportsTheParametersThatItHasWhenBuilt) {
  for (DecoderConfig config : dense_and_routed()) {
    for (const bool tied : {false, true}) {
      config.tied_head = tied;
      const Layers layers = with_blocks_in_parts(decoder_layers(config, DecoderOutput::Loss));
      std::map<std::string, double> built;
      for (const Layer& layer : layers) built[layer.name()] = local_elements(layer.parameters());
      EXPECT_EQ(reported_parameters(config, 1), built) << config.family.name;
      EXPECT_EQ(parameter_count(decoder_costs(config)), local_elements(parameters(layers))) << config.family.name;
    }
  }
}

TEST(Costs, UnderTensorParallelismEachLayerReportsTheParametersOfTheFullestRank) {
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, [&](const Group& world) {
      for (const DecoderConfig& config : dense_and_routed()) {
        const Layers layers = with_blocks_in_parts(decoder_layers(config, DecoderOutput::Loss));
        parallelize(layers, world, decoder_plan(config));
        std::map<std::string, double> fullest;
        for (const Layer& layer : layers) {
          const at::Tensor count = at::scalar_tensor(local_elements(layer.parameters()), at::kDouble);
          world.all_reduce(count, Reduce::Max).wait();
          fullest[layer.name()] = count.item<double>();
        }
        EXPECT_EQ(reported_parameters(config, ranks), fullest) << config.family.name << " on " << ranks;
      }
    });
  }
}

TEST(Costs, ABlockCostsSixFlopsForEachWeightAndForEachKeyAndValueThatATokenSees) {
  DecoderConfig config = kOddLlama;
  config.seq_len = 100;
  const Layers layers = decoder_layers(config);
  const int attention = 6 * ((54 * (54 + 18 + 18 + 54)) + (2 * 54 * 100 / 2));
  const int mlp = 6 * 3 * 54 * 75;
  EXPECT_EQ(layers[1].parts().at(0).cost(), attention);
  EXPECT_EQ(layers[1].parts().at(1).cost(), mlp);
  EXPECT_EQ(layers[1].cost(), attention + mlp);
  EXPECT_EQ(layers.back().cost(), 6 * 54 * 67);
  EXPECT_TRUE(std::ranges::none_of(layers, &Layer::is_built));

  // The first 20 tokens see 10 keys on average, and the other 80 see 20 each.
  config.sliding_window = 20;
  EXPECT_EQ(decoder_layers(config)[1].cost(), attention + mlp - (6 * 2 * 54 * (50 - 18)));
}

}  // namespace
}  // namespace braid::test
