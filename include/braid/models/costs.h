#pragma once

/// \file
/// What a model's layers report about their size, time and memory, so that a layout can be planned without building
/// any.

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace braid {

/// How the layers will be run.
struct CostSettings {
  int64_t seq_len = 0;            ///< The tokens in one sequence.
  int64_t microbatch = 1;         ///< The sequences in a microbatch.
  int64_t tp = 1;                 ///< The degree of tensor parallelism.
  int64_t cp = 1;                 ///< The degree of context parallelism.
  int64_t ep = 1;                 ///< The degree of expert parallelism.
  bool sequence_parallel = true;  ///< Whether tensor parallelism also shards the norms along the sequence.
  bool on_gpu = false;            ///< Whether the layers run on a GPU, whose kernels keep other tensors than the CPU's.
  bool has_fused_kernels = true;  ///< False for a GPU on which LibTorch's operators replace braid's kernels.
  int64_t element_bytes = 4;      ///< The size of one element of an activation.
  bool trains_weights = true;     ///< False if the model's own weights are frozen, as under LoRA.
};

/// The cost of one layer on the tensor-parallel rank that has the largest share of it. Memory is counted in elements of
/// `CostSettings::element_bytes`.
struct LayerCost {
  double parameters = 0;  ///< The number of parameter elements that the rank holds.
  /// How many of `parameters` are the model's embedding weight again. A rank that has both layers holds them once.
  double tied_parameters = 0;
  /// How many of `parameters` are those of routed experts, which FSDP shards over `CostSettings::ep` times fewer ranks.
  double expert_parameters = 0;

  double product_flops = 0;    ///< The FLOPs of forward's matrix products, for one token. Backward takes twice as many.
  double attention_flops = 0;  ///< The FLOPs of forward's attention, for one token.
  double elementwise_flops = 0;  ///< The other FLOPs of forward and backward together, for one token.
  /// The elements that forward keeps for backward, for one token. The index is a `Recompute`: none, selective or full.
  std::array<double, 3> kept{};
  double temporary = 0;         ///< The elements that the layer holds beside `kept` while it runs, for one token.
  double written = 0;           ///< The elements that forward writes, for one token.
  double recomputed_flops = 0;  ///< How many of `product_flops` selective recomputation runs again.
  /// The elements for one token that tensor parallelism sums in forward, and again in backward.
  double all_reduced = 0;
  /// The elements of one token's keys and values, which context parallelism gathers in forward and again in backward.
  double keys_and_values = 0;
  /// The elements for one token that expert parallelism sends to the experts and back in forward, and again in
  /// backward.
  double dispatched = 0;

  /// The share of backward's work that forward already does, as a head that computes the loss in chunks does.
  double backward_done_in_forward = 0;
};

/// The layers of a model that all have the same cost, such as the MLPs of its blocks.
struct LayerKind {
  std::vector<std::string> layers;  ///< Their names. A layer that has `parts` is listed as those.
  bool in_block = false;            ///< Whether they are parts of transformer blocks, which are worth recomputing.
  std::function<LayerCost(const CostSettings&)> cost;  ///< Returns the cost of one of these layers.
};

/// Returns the number of a model's parameters, in which a tied weight counts once.
double parameter_count(const std::vector<LayerKind>& kinds);

}  // namespace braid
