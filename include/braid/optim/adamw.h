#pragma once

#include <braid/nn/parameter.h>

#include <cstdint>
#include <span>
#include <vector>

namespace braid {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;   ///< On parameters of two or more dimensions.
  bool decay_vectors = false;  ///< Whether it is on the others too.
};

/// AdamW on the box of each parameter that this rank keeps, in one fused pass over each.
class AdamW {
 public:
  AdamW(const Parameters& parameters, const AdamWOptions& options);

  /// May be changed between steps.
  AdamWOptions& options() { return options_; }

  /// Whether the weight decay applies to `parameter`.
  bool decays(const Parameter& parameter) const { return options_.decay_vectors || parameter.shape().size() >= 2; }

  /// Updates each parameter that has a gradient, as if that had been multiplied by `gradient_scale`.
  void step(double gradient_scale = 1);
  /// Frees the gradients.
  void zero_grad();

  /// What is kept for one parameter. The moments are undefined before its first step.
  struct Slot {
    Parameter parameter;
    at::Tensor exp_avg;
    at::Tensor exp_avg_sq;
    int64_t steps = 0;
  };
  std::span<Slot> slots() { return slots_; }

 private:
  std::vector<Slot> slots_;
  AdamWOptions options_;
};

}  // namespace braid
