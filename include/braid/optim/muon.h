#pragma once

/// \file
/// The Muon optimiser, which works in every layout.

#include <braid/comm/group.h>
#include <braid/optim/optimizer.h>

#include <array>
#include <cstdint>
#include <memory>

namespace braid {

namespace detail {
class MatrixExchange;
}

/// How Muon scales the learning rate for a matrix of A rows and B columns, like `adjust_lr_fn` in `torch.optim.Muon`.
enum class AdjustLr : uint8_t {
  Original,       ///< By sqrt(max(1, A / B)).
  MatchRmsAdamW,  ///< By 0.2 * sqrt(max(A, B)), so that AdamW's learning rate and weight decay carry over.
};

/// The settings of `Muon`, with the names and the defaults of `torch.optim.Muon`.
struct MuonOptions {
  double lr = 1e-3;           ///< The learning rate, before `adjust_lr` scales it.
  double weight_decay = 0.1;  ///< The decoupled weight decay.
  double momentum = 0.95;     ///< The decay of the running mean of the gradient.
  bool nesterov = true;       ///< Whether the update looks one step ahead of that mean.
  /// The coefficients (a, b, c) of a Newton-Schulz iteration, which turns X into a X + (b X X' + c (X X')^2) X.
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};
  double eps = 1e-7;                        ///< The least norm that a matrix is divided by before the iterations.
  int64_t ns_steps = 5;                     ///< The number of Newton-Schulz iterations.
  AdjustLr adjust_lr = AdjustLr::Original;  ///< The scaling of the learning rate by a matrix's shape.
};

/// `torch.optim.Muon` for a distributed model. Muon is for the matrices of hidden layers: give embeddings, the output
/// head, norms and biases to an `AdamW`. A parameter of three dimensions is a stack of matrices, as experts are.
///
/// Each matrix is orthogonalised whole, in bfloat16, on one of the ranks that hold a part of it, and those ranks share
/// that work evenly. `prepare_step` and `step` are therefore collective.
class Muon : public Optimizer {
 public:
  /// Makes an optimiser for `parameters`, after the model has been distributed. The call is collective over `world`,
  /// whose ranks together hold the model. Each rank passes the parameters that it has, and ranks know a parameter by
  /// its name, as checkpoints do.
  Muon(const Parameters& parameters, const Group& world, const MuonOptions& options);

  /// The options may be changed between steps, as a learning-rate schedule does.
  MuonOptions& options() { return options_; }

  std::vector<double*> numeric_options(const Parameter& parameter) override;

 private:
  void prepare(std::span<const Slot* const> slots, double gradient_scale) override;
  void update(std::span<const Slot* const> slots, double gradient_scale) override;

  MuonOptions options_;
  std::shared_ptr<const detail::MatrixExchange> exchange_;
  Tensors directions_;  // Between `prepare` and `update`: each slot's box of its orthogonalised matrices.
};

}  // namespace braid
