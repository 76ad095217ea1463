#pragma once

#include <braid/braid.h>

#include "tests/helpers/parity.h"

#include <torch/torch.h>

namespace braid::test {

/// Experts as a user might write them, with a loop that skips those without rows.
struct LoopedExpertsImpl : torch::nn::Module {
  static constexpr int64_t kDim = 6;
  static constexpr int64_t kHidden = 4;

  explicit LoopedExpertsImpl(int64_t experts)
      : up(register_parameter("up", torch::empty({experts, kDim, kHidden}))),
        down(register_parameter("down", torch::empty({experts, kHidden, kDim}))),
        gain(register_parameter("gain", torch::empty({experts}))) {}

  /// `weights` [rows, 1] multiply the results.
  at::Tensor forward(const at::Tensor& rows, const at::Tensor& counts, const at::Tensor& weights) const {
    Tensors results;
    for (int64_t expert = 0, start = 0; expert < counts.size(0); ++expert) {
      const auto count = counts[expert].item<int64_t>();
      if (count > 0)
        results.push_back(rows.narrow(0, start, count).mm(up[expert]).tanh().mm(down[expert]) * gain[expert]);
      start += count;
    }
    return at::cat(results) * weights;
  }

  at::Tensor up;
  at::Tensor down;
  at::Tensor gain;
};

/// Adds to each token the result of the one expert that the named input "choices" gives it.
struct MixtureImpl : torch::nn::Module {
  explicit MixtureImpl(int64_t count)
      : count(count),
        gate(register_module("gate", torch::nn::Linear(LoopedExpertsImpl::kDim, 1))),
        experts(register_module("experts", std::make_shared<HookedImpl<LoopedExpertsImpl>>(count))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& choices) {
    const at::Tensor order = choices.argsort();
    const at::Tensor counts = choices.unsqueeze(1).eq(at::arange(count, choices.options())).sum(0);
    const at::Tensor rows = x.index_select(0, order);
    return x.index_add(0, order, experts->forward(rows, counts, gate(rows).sigmoid()));
  }

  int64_t count;
  torch::nn::Linear gate;
  std::shared_ptr<HookedImpl<LoopedExpertsImpl>> experts;
};

/// Two mixtures, `layers.0` and `layers.1`.
inline Layers mixtures(int64_t experts, uint64_t seed = 0) {
  Layers layers;
  for (int i = 0; i < 2; ++i) {
    const auto mixture = std::make_shared<MixtureImpl>(experts);
    randomize(*mixture, seed + i);
    layers.push_back(Layer(fmt::format("layers.{}", i), mixture).read("choices"));
  }
  return layers;
}

inline Plan expert_plan() { return {{"layers.*.experts", ExpertParallel()}}; }

}  // namespace braid::test
