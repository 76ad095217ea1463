// What context parallelism keeps and sends.

#include "tests/context_parallel/fixture.h"

#include <c10/core/Allocator.h>

namespace braid::test {
namespace {

constexpr int64_t kLength = 256;
const DecoderConfig kOneBlock{.vocab_size = 67, .dim = 32, .layers = 1, .heads = 4, .kv_heads = 2, .ffn_dim = 8};
constexpr int64_t kKeyAndValueBytes = 2L * 2 * 8 * 4;

/// The bytes of the tensors that this thread has made and that are still alive.
struct AliveBytes : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*pointer*/, int64_t change, size_t /*held*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    bytes += change;
  }
  bool memoryProfilingEnabled() const override { return true; }

  std::atomic<int64_t> bytes = 0;
};

struct CausalCoreImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) const {
    return ops::attention(query, key, value, options);
  }

  ops::AttentionOptions options;
};

TEST(ContextParallel, KeepsNoGatheredKeysOrValuesForBackward) {
  for (const bool is_braids : {true, false}) {
    on_ranks(4, [&](const Group& world) {
      const auto ours = std::make_shared<CoreAttention>(CoreAttention::Settings{});
      const auto theirs = std::make_shared<HookedImpl<CausalCoreImpl>>();
      const auto block = std::make_shared<torch::nn::Module>();
      block->register_module("core", is_braids ? std::shared_ptr<torch::nn::Module>(ours) : theirs);
      const Layer layer("block", {block, [&](const Tensors& x) {
                                    return Tensors{is_braids ? ours->forward(x[0], x[0], x[0], {})
                                                             : theirs->forward(x[0], x[0], x[0])};
                                  }});
      parallelize(layer, world, {{"block", ShardSequenceInput()}, {"block.core", ContextParallel()}});
      const at::Tensor heads = random({1, kLength, 2, 32}, 1).requires_grad_();
      const auto alive = std::make_shared<AliveBytes>();
      const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, alive);
      const at::Tensor output = layer({heads})[0];
      // The shard and the output, which a user's module has twice. The whole keys alone would be four shards.
      EXPECT_LT(alive->bytes, (is_braids ? 2.2 : 3.2) * static_cast<double>(output.nbytes())) << is_braids;
    });
  }
}

/// The bytes of rank 0's all-to-alls in forward, and in backward.
std::pair<int64_t, int64_t> exchanged_bytes(const DecoderConfig& config, const NamedTensors& named = {},
                                            Recompute mode = Recompute::None) {
  std::pair<int64_t, int64_t> bytes;
  on_ranks(4, [&](const Group& world) {
    const Layers layers = with_values(decoder_layers(config));
    parallelize(layers, world, decoder_context_plan(config));
    recompute(layers[1], mode);
    sum_gradients(layers, world);
    const CommCounter counter;
    const at::Tensor logits = forward(layers, {some_tokens(1, kLength, 1)}, NamedTensors(named))[0];
    const int64_t in_forward = counter.bytes("world", Operation::AllToAll);
    logits.sum().backward();
    if (world.rank() == 0) bytes = {in_forward, counter.bytes("world", Operation::AllToAll) - in_forward};
  });
  return bytes;
}

TEST(ContextParallel, GathersOnlyTheKeysThatAChunkSeesAndAgainInBackward) {
  const auto [in_forward, in_backward] = exchanged_bytes(kOneBlock);
  EXPECT_GE(in_forward, kLength * kKeyAndValueBytes);
  EXPECT_EQ(in_backward, 2 * in_forward);
  EXPECT_EQ(exchanged_bytes(kOneBlock, {}, Recompute::Selective).second, 2 * in_forward);
  EXPECT_EQ(exchanged_bytes(kOneBlock, {}, Recompute::Full).second, 3 * in_forward);

  constexpr int64_t kChunk = kLength / 8;
  DecoderConfig sliding = kOneBlock;
  sliding.sliding_window = 5;
  sliding.sliding_blocks = {true};
  EXPECT_EQ(exchanged_bytes(sliding).first, 2 * (kChunk + 4) * kKeyAndValueBytes);
  const at::Tensor records = at::arange(kLength).remainder(16).unsqueeze(0);
  EXPECT_EQ(exchanged_bytes(kOneBlock, {{kPositions, records}}).first, 2 * kChunk * kKeyAndValueBytes);
}

}  // namespace
}  // namespace braid::test
