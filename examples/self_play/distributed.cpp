// Learns Connect Four by self-play. one_process.cpp is plain LibTorch, and distributed.cpp is the same run on any
// number of ranks. See docs/self-play.md.
//
//   example_self_play_one_process [STEPS]
//   braid launch -n 2 -- example_self_play_distributed [STEPS]

#include <braid/braid.h>

#include "learning.h"

int main(int argc, char** argv) {
  constexpr int64_t kGames = 64;
  constexpr int64_t kStepsBetweenGames = 4;
  constexpr int64_t kStepsBetweenReports = 40;
  constexpr int64_t kBatch = 256;
  const int64_t steps = argc > 1 ? std::stoll(argv[1]) : 200;

  const braid::Group world = braid::init();
  braid::ops::use_fast_convolutions();
  torch::manual_seed(0);
  ResNet net;
  braid::sync_batch_norm(net, world);
  braid::DataParallel model(net, world);
  torch::optim::Adam optimizer(net->parameters(), 0.002);
  ReplayBuffer replay(4096);

  for (int64_t step = 1; step <= steps; ++step) {
    if (step % kStepsBetweenGames == 1) {
      const torch::Tensor seeds = torch::randint(int64_t{1} << 62, {kGames}, torch::kLong);
      replay.add(torch::cat(world.all_gather_uneven(self_play(net, seeds.tensor_split(world.size())[world.rank()]))));
    }
    const torch::Tensor batch = replay.sample(kBatch).tensor_split(world.size())[world.rank()];
    model.set_weight(static_cast<double>(batch.size(0)));
    optimizer.zero_grad();
    ppo_loss(net, batch).backward();
    optimizer.step();
    if (step % kStepsBetweenReports != 0 && step != steps) continue;
    if (world.rank() == 0) report(net, optimizer, step);
  }
}
