#pragma once

/// \file
/// LoRA: low-rank adapters on the linear modules of a frozen model, with the meaning that they have in PEFT.
/// docs/lora.md shows how to use them.

#include <braid/nn/layer.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

/// The settings of `add_lora`. A module with an adapter computes
/// `x @ weight.T + bias + (alpha / rank) * dropout(x) @ A.T @ B.T`.
struct LoraOptions {
  int64_t rank = 8;                  ///< The inner dimension of the product of A and B.
  std::optional<double> alpha = {};  ///< The numerator of `scale`. Default: 2 * rank.

  /// The modules that get adapters, as `is_lora_target` matches them. Default: every possible target but `lm_head`.
  std::vector<std::string> targets = {};

  double dropout = 0;  ///< The probability with which an element of an adapter's input is dropped in training.

  /// A begins with normal values of PEFT's variance, which depend only on this seed, A's name and the global index.
  /// B begins at zero, so the model's outputs are at first unchanged.
  uint64_t seed = 0;

  /// Sibling modules that take the same input and are one module elsewhere, by that module's name. With
  /// `{"qkv_proj", {"q_proj", "k_proj", "v_proj"}}`, the target is `qkv_proj`, and its parts share one A and one mask.
  /// The first part holds that A, and each part holds its own rows of B.
  std::map<std::string, std::vector<std::string>> fused = {};

  /// The factor of an adapter's output: `alpha / rank`.
  double scale() const { return alpha ? *alpha / static_cast<double>(rank) : 2; }
};

/// PEFT's rule: whether `target` is the whole name of `module`, or the end of that name after a dot.
bool is_lora_target(std::string_view module, std::string_view target);

/// Whether the parameter of that name is an adapter's A or B.
bool is_adapter(std::string_view parameter);

/// Freezes every parameter of the layers, and gives each target the trainable parameters `lora_A.weight` [rank, in] and
/// `lora_B.weight` [out, rank]. A target is a `torch::nn::Linear`, `Hooked` or not, or a projection of braid's decoder.
/// `Experts` has the targets `gate_proj`, `up_proj` and `down_proj`. Each gets a pair of matrices for every expert,
/// such as `lora_A.up_proj` [experts, rank, in] and `lora_B.up_proj` [experts, out, rank]. A router is no target.
///
/// Give the optimiser and the checkpoint's `State` the `trainable` parameters.
///
/// With dropout, each layer reads the named input `kSampleKeys`, so the masks are the same in every layout.
///
/// `layers` is the whole model. Call `add_lora` once, before every other transformation. The call builds no deferred
/// layer, but looks into copies of such layers until it has seen each target, and throws a UsageError that lists the
/// choices if a target matches no module.
void add_lora(const Layers& layers, const LoraOptions& options);
/// Adds adapters to a whole model that is one layer, as the overload for a list of layers does.
void add_lora(const Layer& model, const LoraOptions& options);

/// Adds adapters to a module that is called directly, without a `Layer`. Dropout then draws its masks from LibTorch's
/// generator.
void add_lora(torch::nn::Module& model, const LoraOptions& options);

/// Returns `weight + scale * B @ A` in float32, or in float64 if the weight has that dtype. The three may also be
/// stacks, with a matrix for each expert.
at::Tensor merged_weight(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b, double scale);

/// Adds each adapter to its weight, and removes it, like PEFT's `merge_and_unload`. The weights stay frozen. The model
/// must be whole on this rank: use `gather_model` to copy a sharded model into a plain one with the same adapters.
/// Throws a UsageError, and changes nothing, if an adapted weight is sharded or is tied to another module's.
void merge_lora(const Layers& layers);
/// Merges the adapters of a module that is called directly, as the overload for layers does.
void merge_lora(torch::nn::Module& model);

}  // namespace braid
