#pragma once

// Self-play, a replay buffer and PPO's loss. Nothing here knows of other processes.
//
// A *position* is one row of floats: the board's planes, the move that was played, the logarithm of that move's
// probability at the time, and the game's outcome for the player who moved.

#include "resnet.h"

#include <torch/torch.h>

#include <iostream>
#include <random>
#include <span>
#include <vector>

inline constexpr int64_t kMove = int64_t{2} * ConnectFour::kCells;
inline constexpr int64_t kLogProbability = kMove + 1;
inline constexpr int64_t kOutcome = kMove + 2;
inline constexpr int64_t kPositionSize = kMove + 3;

struct Game {
  ConnectFour board;
  std::mt19937_64 random;
  std::vector<torch::Tensor> positions;  // Their outcomes are missing.
};

/// Plays one game for each of `seeds`, all in one batch. With `against_chance`, the net plays against random moves, and
/// begins the games with even seeds.
inline std::vector<Game> play(ResNet& net, const torch::Tensor& seeds, bool against_chance = false) {
  const torch::NoGradGuard no_grad;
  net->eval();
  std::vector<Game> games(seeds.size(0));
  for (int64_t i = 0; i < seeds.size(0); ++i) games[i].random.seed(seeds[i].item<int64_t>());
  for (int move = 0; move < ConnectFour::kCells; ++move) {
    std::vector<int64_t> running;
    std::vector<torch::Tensor> planes;
    for (int64_t i = 0; i < std::ssize(games); ++i) {
      if (games[i].board.is_over()) continue;
      running.push_back(i);
      planes.push_back(games[i].board.planes());
    }
    if (running.empty()) break;
    const torch::Tensor policies = std::get<0>(net(torch::stack(planes)));
    for (int64_t row = 0; row < std::ssize(running); ++row) {
      Game& game = games[running[row]];
      const bool is_random = against_chance && (seeds[running[row]].item<int64_t>() + move) % 2 == 1;
      const torch::Tensor odds = is_random ? (policies[row] > -1e8).to(torch::kFloat) : policies[row].exp();
      const std::span weights(odds.data_ptr<float>(), ConnectFour::kColumns);
      const int column = std::discrete_distribution(weights.begin(), weights.end())(game.random);
      const torch::Tensor choice =
          torch::tensor({static_cast<float>(column), policies[row][column].item<float>(), 0.F});
      game.positions.push_back(torch::cat({planes[row].flatten(), choice}));
      game.board.play(column);
    }
  }
  net->train();
  return games;
}

/// The positions of the net's games against itself, in the order of `seeds`. A late move counts more for the outcome.
inline torch::Tensor self_play(ResNet& net, const torch::Tensor& seeds) {
  constexpr double kDiscount = 0.9;
  std::vector<torch::Tensor> positions = {torch::empty({0, kPositionSize})};
  for (const Game& game : play(net, seeds)) {
    const torch::Tensor moves_left = torch::arange(game.board.moves() - 1, -1, -1);
    positions.push_back(torch::stack(game.positions));
    if (game.board.is_won()) positions.back().select(1, kOutcome).copy_(torch::pow(-kDiscount, moves_left));
  }
  return torch::cat(positions);
}

/// The latest positions.
class ReplayBuffer {
 public:
  explicit ReplayBuffer(int64_t capacity) : capacity_(capacity) {}

  void add(const torch::Tensor& positions) { positions_ = torch::cat({positions_, positions}).slice(0, -capacity_); }
  torch::Tensor sample(int64_t count) const {
    return positions_.index_select(0, torch::randint(positions_.size(0), {count}));
  }

 private:
  int64_t capacity_;
  torch::Tensor positions_ = torch::empty({0, kPositionSize});
};

/// The mean over `positions` of PPO's loss: the value's squared error, less the policy's clipped gain and its entropy.
inline torch::Tensor ppo_loss(ResNet& net, const torch::Tensor& positions) {
  const auto [policy, value] =
      net(positions.slice(1, 0, kMove).reshape({-1, 2, ConnectFour::kRows, ConnectFour::kColumns}));
  const torch::Tensor played = policy.gather(1, positions.narrow(1, kMove, 1).to(torch::kLong)).squeeze(1);
  const torch::Tensor ratio = (played - positions.select(1, kLogProbability)).exp();
  const torch::Tensor advantage = positions.select(1, kOutcome) - value;
  const torch::Tensor gain = torch::min(ratio * advantage.detach(), ratio.clamp(0.7, 1.3) * advantage.detach());
  const torch::Tensor entropy = -(policy.exp() * policy).sum(1);
  return (advantage.square() - gain - 0.02 * entropy).mean();
}

/// Prints how often the net beats random moves, and saves the net and its optimiser in the current folder.
inline void report(ResNet& net, const torch::optim::Optimizer& optimizer, int64_t step) {
  constexpr int64_t kGames = 100;
  const std::vector<Game> games = play(net, torch::arange(kGames), /*against_chance=*/true);
  int64_t won = 0;
  for (int64_t seed = 0; seed < kGames; ++seed)
    won += games[seed].board.is_won() && (seed + games[seed].board.moves()) % 2 == 1 ? 1 : 0;
  std::cout << "step " << step << ": won " << won << " of " << kGames << " games against random moves\n" << std::flush;
  torch::save(net, "net.pt");
  torch::save(optimizer, "optimizer.pt");
}
