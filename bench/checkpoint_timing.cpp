// braid's side of checkpoints.py. Prints the seconds of a save, a load and the pause of an asynchronous save, each
// round.
//
//   checkpoint_timing FOLDER ROUNDS

#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/init.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/launch/launch.h>
#include <braid/models/llama.h>

#include "timing.h"

#include <ATen/ATen.h>

int main(int argc, char** argv) {
  if (argc != 3) return braid::report_failure(braid::UsageError("usage: checkpoint_timing FOLDER ROUNDS"));
  if (!braid::launched()) return braid::launch(2, {"/proc/self/exe", argv[1], argv[2]});
  const braid::Group world = braid::init();
  const braid::Layers layers =
      braid::llama_layers({.vocab_size = 8192, .dim = 512, .layers = 8, .heads = 8, .kv_heads = 4, .ffn_dim = 1536});
  const braid::Parameters parameters = braid::fully_shard(layers, world).parameters();
  braid::initialize(parameters, 0);
  braid::AdamW optimizer(parameters, {});
  for (const at::Tensor& box : braid::local_tensors(parameters)) box.mutable_grad() = at::randn_like(box);
  optimizer.step();

  const braid::State state = braid::State().add(layers).add(optimizer);
  const auto timed = [&world](const std::function<void()>& run) {
    world.barrier().wait();
    return braid::bench::seconds([&] {
      run();
      world.barrier().wait();
    });
  };
  const std::filesystem::path root = argv[1];
  braid::Checkpoints in_background(root, world, {.keep = 0, .async = true});
  for (int round = 0; round < std::stoi(argv[2]); ++round) {
    const std::filesystem::path folder = root / std::to_string(round);
    const double save = timed([&] { braid::save_checkpoint(state, folder, world); });
    const double load = timed([&] { braid::load_checkpoint(state, folder, world); });
    const double pause = timed([&] { in_background.save(state, round); });
    in_background.wait();
    if (world.rank() == 0) fmt::print("{} {} {}\n", save, load, pause);
  }
}
