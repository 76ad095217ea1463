#pragma once

/// \file
/// A fused AdamW that works in every layout.

#include <braid/optim/optimizer.h>

namespace braid {

/// The settings of `AdamW`. The defaults are those usual for language models, and differ from PyTorch's.
struct AdamWOptions {
  double lr = 1e-3;            ///< The learning rate.
  double beta1 = 0.9;          ///< The decay of the running mean of the gradient.
  double beta2 = 0.95;         ///< The decay of the running mean of the squared gradient.
  double eps = 1e-8;           ///< The term that is added to the denominator of the update.
  double weight_decay = 0.1;   ///< The decay of the parameters that have two or more dimensions.
  bool decay_vectors = false;  ///< Whether the weight decay applies to the other parameters too.
  /// Whether the moments of parameters on a GPU stay in the host's memory, and the host computes the update. That frees
  /// 8 bytes of the GPU's memory for each parameter, and gives the same numbers. `step` then waits for the GPU.
  bool offload = false;
};

/// AdamW on the box of each parameter that this rank keeps, in one fused pass over the boxes.
class AdamW : public Optimizer {
 public:
  /// Makes an optimiser for `parameters`, after the model has been distributed. The first step allocates the moments.
  AdamW(const Parameters& parameters, const AdamWOptions& options);

  /// The options may be changed between steps, as a learning-rate schedule does.
  AdamWOptions& options() { return options_; }

  at::Device state_device(const Parameter& parameter) const override {
    return options_.offload ? at::kCPU : parameter.local().device();
  }
  std::vector<double*> numeric_options(const Parameter& parameter) override;

 private:
  void update(std::span<const Slot* const> slots, double gradient_scale) override;
  bool decays(const Parameter& parameter) const { return options_.decay_vectors || parameter.shape().size() >= 2; }

  AdamWOptions options_;
};

}  // namespace braid
