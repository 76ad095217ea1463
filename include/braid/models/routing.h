#pragma once

/// \file
/// The settings of a mixture of experts.

#include <cstdint>
#include <vector>

namespace braid {

/// How a router chooses and weighs each token's experts.
struct Routing {
  /// How the router's logits become scores. Both are computed in at least float32.
  enum class Scores : uint8_t {
    Softmax,  ///< A softmax over all experts, as in Mixtral.
    Sigmoid,  ///< A sigmoid of each logit, as in DeepSeek-V3.
  };

  int64_t experts = 0;              ///< The number of routed experts.
  int64_t active = 0;               ///< How many of them each token goes to, like `num_experts_per_tok`.
  Scores scores = Scores::Softmax;  ///< How logits become scores.
  bool normalize = true;  ///< Whether a token's chosen scores are divided by their sum, like `norm_topk_prob`.
  double scale = 1;       ///< Multiplies the experts' weights, like `routed_scaling_factor`.
  int64_t groups = 1;     ///< The number of equal runs into which the experts are divided, like `n_group`.
  /// A token chooses only within this many groups, like `topk_group`. Groups are ranked by the sum of their two best
  /// scores.
  int64_t active_groups = 1;
  /// Whether experts are chosen by their score plus the float32 buffer `e_score_correction_bias`. The experts' weights
  /// are still their plain scores.
  bool has_bias = false;
  double balance_loss = 0;  ///< The coefficient of the balance loss. With 0, the router adds nothing to the loss.
  /// In training, each element of the router's and the experts' input is multiplied by a random number from
  /// `1 - jitter` to `1 + jitter`, like Mixtral's `router_jitter_noise`.
  double jitter = 0;
};

/// The mixture of experts that takes the place of the MLP in a decoder's routed blocks.
struct ExpertsConfig {
  Routing routing;                  ///< The settings of every block's router.
  int64_t ffn_dim = 0;              ///< The width inside one routed expert.
  int64_t shared_ffn_dim = 0;       ///< The width inside the shared expert, which every token goes to. 0 means none.
  std::vector<bool> routed_blocks;  ///< For each block, whether it has experts. Default: every block.
};

}  // namespace braid
