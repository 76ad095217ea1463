// Context and expert parallelism together with the other axes.

#include "tests/device/devices.h"

namespace braid::test {
namespace {

TEST_F(Device, ExpertParallelismGivesThePlainGradients) {
  constexpr const char* kMixture =
      "model = {architecture = 'qwen3_moe', dim = 16, layers = 2, heads = 2, vocabulary = 97, experts = 5, "
      "active_experts = 2, expert_ffn = 16}";
  const auto expect = [&](const std::string& options, Backend backend = Backend::Auto) {
    expect_plain_steps("--training.global_batch 5 --parallel.ep 2 " + options, kMixture, backend);
  };
  expect("--parallel.dp_shard 2", Backend::Shm);
  expect("--parallel.dp_shard 4 --training.dtype bfloat16 --training.recompute selective");
  expect("--parallel.cp 2 --parallel.dp_replicate 2 --training.dtype bfloat16 --lora.rank 8");
  expect("--parallel.pp 2 --parallel.cp 2 --parallel.tp 2 --parallel.schedule ZB-H1 --data.path pairs.jsonl");
}

}  // namespace
}  // namespace braid::test
