#pragma once

// A policy and value network in the shape of AlphaZero's, from stock modules.

#include "connect_four.h"

#include <torch/torch.h>

#include <tuple>

struct ConvNormImpl : torch::nn::Module {
  ConvNormImpl(int64_t in, int64_t out, int64_t side)
      : conv(register_module("conv",
                             torch::nn::Conv2d(torch::nn::Conv2dOptions(in, out, side).padding(side / 2).bias(false)))),
        norm(register_module("norm", torch::nn::BatchNorm2d(out))) {}

  torch::Tensor forward(const torch::Tensor& x) { return norm(conv(x)); }

  torch::nn::Conv2d conv;
  torch::nn::BatchNorm2d norm;
};
TORCH_MODULE(ConvNorm);

struct ResidualImpl : torch::nn::Module {
  explicit ResidualImpl(int64_t channels)
      : first(register_module("first", ConvNorm(channels, channels, 3))),
        second(register_module("second", ConvNorm(channels, channels, 3))) {}

  torch::Tensor forward(const torch::Tensor& x) { return torch::silu(x + second(torch::silu(first(x)))); }

  ConvNorm first, second;
};
TORCH_MODULE(Residual);

struct ResNetImpl : torch::nn::Module {
  static constexpr int64_t kBlocks = 5;
  static constexpr int64_t kChannels = 64;
  static constexpr int64_t kHeadChannels = 8;

  ResNetImpl() {
    for (int64_t block = 0; block < kBlocks; ++block) tower->push_back(Residual(kChannels));
  }

  /// For `planes` [batch, 2, rows, columns]: the logarithm of each column's probability, and the expected outcome for
  /// the player to move, from -1 to 1.
  std::tuple<torch::Tensor, torch::Tensor> forward(const torch::Tensor& planes) {
    const torch::Tensor features = torch::silu(head(tower->forward(torch::silu(stem(planes))))).flatten(1);
    const torch::Tensor is_full = planes.select(2, ConnectFour::kRows - 1).sum(1) > 0;
    return {policy(features).masked_fill(is_full, -1e9).log_softmax(1), value(features).tanh().squeeze(1)};
  }

  ConvNorm stem = register_module("stem", ConvNorm(2, kChannels, 3));
  torch::nn::Sequential tower = register_module("tower", torch::nn::Sequential());
  ConvNorm head = register_module("head", ConvNorm(kChannels, kHeadChannels, 1));
  torch::nn::Linear policy =
      register_module("policy", torch::nn::Linear(kHeadChannels* ConnectFour::kCells, ConnectFour::kColumns));
  torch::nn::Linear value = register_module("value", torch::nn::Linear(kHeadChannels* ConnectFour::kCells, 1));
};
TORCH_MODULE(ResNet);
