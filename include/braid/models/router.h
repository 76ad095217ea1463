#pragma once

/// \file
/// The router of a mixture of experts. docs/experts.md shows it in a model.

#include <braid/models/routing.h>
#include <braid/nn/dropout.h>
#include <braid/nn/hooked.h>
#include <braid/nn/layer.h>

#include <memory>
#include <string>

namespace braid {

/// The optional named input from which a decoder's routers learn which tokens are padding: [batch, seq], bool or
/// integers, and 0 for padding. Attention does not read it.
inline constexpr const char* kTokenMask = "token_mask";

/// The name of a router's buffer that balances the experts.
inline constexpr const char* kRouterBias = "e_score_correction_bias";

/// What a router may be told about its tokens. Each tensor may be undefined.
struct RouterInputs {
  /// [batch, seq], and 0 for padding. Padding goes to no expert, and takes no part in the counts or the balance loss.
  at::Tensor token_mask;
  /// [batch, seq], and `ops::kIgnoreIndex` where a token has no target. It decides what `Routes::balance_loss` is.
  at::Tensor targets;
  at::Tensor sample_keys;  ///< An integer for each sequence, as for `Dropout`. Only jitter needs the keys.
};

/// A router's decisions, in the form that `ops::sort_by_expert` and `ops::combine_experts` take.
struct Routes {
  at::Tensor tokens;   ///< [batch * seq, dim]: the experts' input, which is the router's input after any jitter.
  at::Tensor choices;  ///< int64 [batch * seq, active]: each token's experts, or -1 for padding.
  at::Tensor weights;  ///< [batch * seq, active], in at least float32: the factor of each chosen expert's output.
  /// The term to add to the loss, which is undefined if `Routing::balance_loss` is 0.
  ///
  /// One sequence's balance loss is `experts * sum(f * p)`, where `f[e]` is the share of its tokens that choose expert
  /// e, and `p[e]` is their mean probability of e. The term is the coefficient times the mean over the sequences. With
  /// `RouterInputs::targets` the term goes with a summed cross-entropy, and is itself a sum, in which a sequence counts
  /// once for each of its targets. In a `Pipeline`, the term is a mean if the loss function's result is, and a step
  /// whose loss is a sum throws without the targets.
  at::Tensor balance_loss;
};

/// Chooses each token's experts and weighs them, as transformers' routers of Mixtral, Qwen3-MoE, OLMoE and DeepSeek-V3
/// do. The logits and all that follows are computed in at least float32. In training, the router reports to the
/// thread's `RoutingLog`.
///
/// Under context parallelism the router needs no style. It gets this rank's tokens, and the ranks sum each sequence's
/// counts, so that each has its own term of the whole sequence's balance loss. The token mask and the targets may be
/// whole, or cut as the tokens are.
///
/// The `Hookable` submodule `top_k` takes the scores [batch, seq, experts] with any bias added, and the token mask,
/// which may be undefined. It returns the choices [batch, seq, active], so a hook on it can replace them.
class RouterImpl : public torch::nn::Module {
 public:
  /// A router for tokens of width `dim`, whose weight has no value until it is initialised or loaded. `name`, usually
  /// the module's name in the model, identifies the router in a `RoutingLog` and seeds its jitter. Throws a UsageError
  /// if the settings are impossible.
  RouterImpl(int64_t dim, const Routing& routing, std::string name, const Init& init = {.std = 0.02});

  /// Routes `input` [batch, seq, dim].
  Routes forward(const at::Tensor& input, const RouterInputs& inputs = {}) const;

  /// The settings that the router was made with.
  const Routing& routing() const { return routing_; }

  at::Tensor weight;                   ///< [experts, dim].
  at::Tensor e_score_correction_bias;  ///< A float32 buffer [experts], if `Routing::has_bias`. It starts at zero.

 private:
  struct TopK;

  Routing routing_;
  std::string name_;
  std::shared_ptr<TopK> top_k_;
};
/// The holder of a `RouterImpl`.
TORCH_MODULE(Router);

/// Throws a UsageError that begins with `owner`, such as "Mixtral", unless a router can have these settings.
void check_routing(const Routing& routing, std::string_view owner);

/// The buffers `e_score_correction_bias` of the layers' routers, by their names in the model. The call builds the
/// layers.
NamedTensors router_biases(const Layers& layers);

}  // namespace braid
