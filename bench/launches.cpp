// Counts the kernels that one steady step of the trainer launches, and the bytes that they move, on the mock of a GPU.
//
// The model is the `1B` flavour with each width and the sequence a sixteenth as long, so that the mock can compute it.
// Every weight and activation is then 1/256 of its real size, and the byte counts are multiplied by 256. The arguments
// are more options for the job. The output is one line of JSON, with rank 0's launches and bytes by kernel.

#include "run/trainer.h"
#include "tests/mock/ranks.h"
#include "tests/train/job_folder.h"

#include <nlohmann/json.hpp>

int main(int argc, char** argv) {
  using namespace braid;  // NOLINT(google-build-using-namespace)
  constexpr size_t kScale = 256;
  const test::TestJob job(
      fmt::format(
          "--training.seq_len 256 --training.global_batch 8 --training.microbatch 2 --training.dtype bfloat16 {}",
          fmt::join(argv + 1, argv + argc, " ")),
      "model = {dim = 128, layers = 16, heads = 4, kv_heads = 1, ffn = 512, vocabulary = 8016, tie_embeddings = true}");
  std::map<std::string, std::array<size_t, 2>> counts;
  test::on_mock(job.config.ranks(), [&](const Group& world) {
    train::Trainer trainer(job, world);
    trainer.start();
    trainer.step();
    mock::take_timeline(world.rank());
    trainer.step();
    if (world.rank() != 0) return;
    for (const mock::Launch& launch : mock::take_timeline(0).launches) {
      counts[launch.name][0] += 1;
      counts[launch.name][1] += kScale * launch.bytes;
    }
  });
  fmt::print("{}\n", nlohmann::json(counts).dump());
}
