#pragma once

#include <braid/models/experts.h>
#include <braid/models/router.h>

#include "models/mlp.h"

namespace braid::detail::decoder {

/// Throws a UsageError unless the config's experts make a model. The config's `routed_blocks` must be filled in.
void check_experts(const DecoderConfig& config);

/// Whether that part of a block adds a balance loss. The config must be resolved.
bool adds_balance_loss(const DecoderConfig& config, int64_t block, BlockPart part);

/// The mixture of experts that is a routed block's `mlp`. Its hooks go around the router and all experts. They get the
/// input and the three tensors of `RouterInputs`, and return the output before dropout, and then any balance loss.
class RoutedMlp : public torch::nn::Module, public Hookable {
 public:
  RoutedMlp(const DecoderConfig& config, int64_t block);

  /// Returns what `Branch::forward` does, and then the balance loss if the model has one.
  Tensors forward(const at::Tensor& x, const at::Tensor& residual, const SideInputs& side) const;

  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings);

 private:
  Tensors mix(const at::Tensor& x, const RouterInputs& inputs, const at::Tensor& residual) const;

  std::shared_ptr<RouterImpl> gate_;
  std::shared_ptr<Experts> experts_;
  std::shared_ptr<Mlp> shared_experts_;  // Null if the model has none.
  Dropout dropout_ = nullptr;
};

}  // namespace braid::detail::decoder
