#pragma once

// The settings of a mixture of experts, in config.json and among a job's keys.

#include "config/config.h"
#include "hub/model_options.h"

#include <string>
#include <vector>

namespace braid::train {

namespace option {

/// The number of experts, and their width. transformers prefers `alias` to `count`. Without the setting `width`,
/// experts have the width of an MLP. Comes before the other options of this file.
ModelOption experts(const char* count, const char* alias, const char* width = nullptr);
/// Mixtral's router: a softmax, whose chosen scores are always normalised, and `router_jitter_noise`.
ModelOption mixtral_router();
/// Qwen3-MoE's and OLMoE's router: a softmax, and `norm_topk_prob`.
ModelOption softmax_router();
/// DeepSeek-V3's router: a sigmoid, a bias, groups and a scale.
ModelOption sigmoid_router();
/// Every `decoder_sparse_step`-th block has experts, except for the `mlp_only_layers`.
ModelOption sparse_blocks();
/// The blocks from `first_k_dense_replace` on have experts, of which `n_shared_experts` take every token.
ModelOption shared_experts();

}  // namespace option

/// The setting that holds `Routing::balance_loss`.
inline constexpr const char* kBalanceLoss = "router_aux_loss_coef";

/// Applies the job's keys to the experts that the options have read into `model`. Unless the model `keeps_sizes`, the
/// sizes that the keys leave out are chosen to suit its width and depth. Returns notices of keys without effect.
std::vector<std::string> apply_expert_keys(const Config& job, bool keeps_sizes, DecoderConfig& model);

/// Says what a resolved model's experts are, for its description.
std::string describe_experts(const ExpertsConfig& experts);

}  // namespace braid::train
