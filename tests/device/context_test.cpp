// Context parallelism on the mock: which kernels run, what runs beside what, and that the host does not wait.

#include <braid/braid.h>

#include "tests/device/devices.h"
#include "tests/mock/ranks.h"
#include "tests/models/fixture.h"

namespace braid::test {
namespace {

class DeviceContext : public Device {};

TEST_F(DeviceContext, HasTheGradientsOfOneProcess) {
  const std::string job = "--model.layers 2 --training.global_batch 4 --training.microbatch 2 --training.seq_len 21 ";
  expect_plain_steps(job + "--parallel.cp 2 --training.dtype float32", JobFolder::kGpt2);
  for (const char* layout : {"--parallel.cp 3 --data.path pairs.jsonl --training.recompute selective",
                             "--parallel.cp 2 --parallel.tp 2 --model.architecture mistral --model.sliding_window 4",
                             "--parallel.cp 2 --parallel.pp 2 --parallel.schedule ZB-H1"}) {
    expect_plain_steps(job + "--training.dtype bfloat16 " + layout);
  }
}

TEST(Context, ExchangesRunBesideFlashAttentionAndTheHostDoesNotWait) {
  const DecoderConfig config{.vocab_size = 67, .dim = 32, .layers = 1, .heads = 4, .kv_heads = 2, .ffn_dim = 8};
  on_mock(2, [&](const Group& world) {
    const Layers layers = with_values(decoder_layers(config, DecoderOutput::Loss));
    parallelize(layers, world, decoder_context_plan(config));
    to_device(layers, world.device());
    set_precision(layers, {.compute_dtype = at::kBFloat16});
    fully_shard(layers, world, {.reduce = Reduce::Sum});
    const at::Tensor tokens = some_tokens(2, 30, 1).to(world.device());
    const NamedTensors named = {{kTargets, tokens}, {kPositions, at::arange(30).remainder(11).expand({2, 30})}};
    for (int step = 0; step < 2; ++step) {
      mock::take_timeline(world.rank());
      forward(layers, {tokens}, NamedTensors(named)).back().backward();
    }
    const mock::Timeline timeline = mock::take_timeline(world.rank());
    EXPECT_TRUE(timeline.host_waits.empty());

    // Two chunks of queries, for each of the two key heads.
    int hidden = 0;
    for (const char* kernel : {"aten::_flash_attention_forward", "aten::_flash_attention_backward"})
      EXPECT_EQ(std::ranges::count(timeline.launches, kernel, &mock::Launch::name), 4);
    for (const mock::Launch& exchange : timeline.launches) {
      const auto hides = [&](const mock::Launch& other) {
        return other.name.starts_with("aten::_flash_attention") && other.overlaps(exchange);
      };
      hidden += exchange.name == "nccl::all_to_all" && std::ranges::any_of(timeline.launches, hides) ? 1 : 0;
    }
    EXPECT_EQ(hidden, 3 * 3) << "all but the first gather of forward and of backward, and the last return";
  });
}

}  // namespace
}  // namespace braid::test
