#pragma once

/// \file
/// The routed experts of braid's decoder, as one module, and their style of tensor parallelism.

#include <braid/models/costs.h>
#include <braid/models/families.h>
#include <braid/nn/hooked.h>
#include <braid/nn/parameter.h>
#include <braid/tensor_parallel/styles.h>

#include <cstdint>
#include <string>
#include <vector>

namespace braid {

/// Many gated MLPs without biases, whose weights are stacked along dimension 0, and which run as grouped products.
///
/// The module takes its sizes from its weights as they are, so a style may cut them: expert parallelism along dimension
/// 0, down to no expert at all, and tensor parallelism along `ffn_dim`.
class ExpertsImpl : public torch::nn::Module {
 public:
  /// The sizes of the experts, and their first weights.
  struct Settings {
    int64_t experts = 0;                                         ///< The number of experts.
    int64_t dim = 0;                                             ///< The width of a row.
    int64_t ffn_dim = 0;                                         ///< The width inside one expert.
    Family::Activation activation = Family::Activation::SwiGlu;  ///< `SwiGlu` or `GeGlu`.
    Init gate_init = {.std = 0.02};                              ///< The first weights of `gate_proj`.
    Init up_init = {.std = 0.02};                                ///< The first weights of `up_proj`.
    Init down_init = {.std = 0.02};                              ///< The first weights of `down_proj`.
  };

  /// Makes the module, whose parameters have no values until they are initialised or loaded.
  explicit ExpertsImpl(const Settings& settings);

  /// Runs each expert on its `counts[e]` consecutive `rows` [rows, dim], as `ops::sort_by_expert` orders them, and
  /// returns [rows, dim]. The rows behind the sum of `counts` give zeros. `keys` are the result of `row_keys`.
  at::Tensor forward(const at::Tensor& rows, const at::Tensor& counts, const at::Tensor& keys = {}) const;

  /// Returns int64 [rows]: the keys from which LoRA's dropout draws each row's mask, or an undefined tensor if nothing
  /// is dropped. A key follows from the row's sample, position and choice, so the masks are the same in every layout.
  /// `places` are those of `ops::sort_by_expert`, for the tokens of the running layer's samples in their order.
  at::Tensor row_keys(const at::Tensor& places) const;

  /// The cost of the module for a token that goes to `active` experts, if all experts have equal loads. The cost
  /// includes keeping the module's input, and leaves out keeping its output and all communication.
  static LayerCost cost(const Settings& settings, int64_t active, const CostSettings& run);

  at::Tensor gate_proj;  ///< [experts, ffn_dim, dim].
  at::Tensor up_proj;    ///< [experts, ffn_dim, dim].
  at::Tensor down_proj;  ///< [experts, dim, ffn_dim].

 private:
  Family::Activation activation_;
};

/// `ExpertsImpl` with hooks, whose inputs are the rows, the counts, and then the keys if those are defined.
class Experts : public HookedImpl<ExpertsImpl> {
 public:
  using HookedImpl::HookedImpl;

  /// Calls `ExpertsImpl::forward` inside the hooks.
  at::Tensor forward(const at::Tensor& rows, const at::Tensor& counts, const at::Tensor& keys = {});
};

/// The style of tensor parallelism for stacked experts, each of which keeps a part of its hidden features. The module's
/// output is then each rank's term of a sum. Combining the experts is linear, so sum the terms after that, with
/// `RedistributeOutput{kPartial, ...}` on the module around the experts.
struct TensorParallelExperts {
  std::vector<std::string> colwise = {"gate_proj", "up_proj"};  ///< The parameters [experts, hidden, dim].
  std::vector<std::string> rowwise = {"down_proj"};             ///< The parameters [experts, dim, hidden].

  /// Cuts the parameters.
  void apply(const StyleSite& site) const;
};

}  // namespace braid
