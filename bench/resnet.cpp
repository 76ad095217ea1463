// One rank of braid's side of bench/resnet.py: the training step of examples/self_play/distributed.cpp.
//
//   bench_resnet FOLDER STEPS BATCH [sync-batch-norm] [fast-convolutions]
//
// Rank 0 leaves the first weights and the batch in FOLDER for the peer, and prints each step's seconds and own loss.

#include <braid/braid.h>

#include "examples/self_play/learning.h"
#include "timing.h"

#include <algorithm>
#include <filesystem>

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv, argv + argc);
  const auto has = [&](const char* flag) { return std::ranges::find(arguments, flag) != arguments.end(); };
  const std::filesystem::path folder = arguments.at(1);
  const int64_t steps = std::stoll(arguments.at(2));
  const int64_t batch_size = std::stoll(arguments.at(3));

  const braid::Group world = braid::init();
  torch::manual_seed(0);
  ResNet net;
  // A game has at least seven moves.
  const torch::Tensor positions = self_play(net, torch::arange(batch_size / 7 + 1)).slice(0, 0, batch_size);
  if (world.rank() == 0) {
    torch::save(net, folder / "net.pt");
    torch::save(positions, folder / "positions.pt");
  }

  braid::ops::use_fast_convolutions(has("fast-convolutions"));
  if (has("sync-batch-norm")) braid::sync_batch_norm(net, world);
  braid::DataParallel model(net, world);
  torch::optim::Adam optimizer(net->parameters(), 0.002);
  const torch::Tensor batch = positions.tensor_split(world.size())[world.rank()];
  for (int64_t step = 0; step < steps; ++step) {
    torch::Tensor loss;
    const double seconds = braid::bench::seconds([&] {
      model.set_weight(static_cast<double>(batch.size(0)));
      optimizer.zero_grad();
      loss = ppo_loss(net, batch);
      loss.backward();
      optimizer.step();
    });
    if (world.rank() == 0) fmt::print("{} {}\n", seconds, loss.item<double>());
  }
}
