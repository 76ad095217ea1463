#pragma once

/// \file
/// The experts' loads in a step, and DeepSeek-V3's balancing by a bias.

#include <braid/comm/group.h>
#include <braid/nn/layer.h>

#include <map>
#include <string>

namespace braid {

/// Adds up what the routers on this thread do while the log exists, which is usually for one step. A forward pass is
/// left out if it runs in evaluation mode or without gradients, or if it is a recomputation. Several logs may exist at
/// once, and each counts every pass. No call of a log makes the host wait for a GPU.
class RoutingLog {
 public:
  /// What one `Router` has done. The tensors are on the router's device.
  struct Entry {
    /// The number of tokens that have gone to each expert, as doubles [experts].
    at::Tensor counts() const;
    /// The mean of the sequences' balance losses without the coefficient, weighted as in `Routes::balance_loss`. It is
    /// `Routing::active` if the loads are even, and 0 if no sequence has a weight.
    at::Tensor balance_loss() const;

    at::Tensor sums;  ///< Doubles: the counts, the weighted sum of the balance losses, and the sum of their weights.
    at::Tensor bias;  ///< The router's own `e_score_correction_bias`, if it has one.
    Tensors choices;  ///< With `keeps_choices`: the choices [batch, seq, active] of each forward pass on this rank.
    Tensors token_masks;  ///< With `keeps_choices`: each of those passes' `RouterInputs::token_mask`.
  };

  /// Starts to count. With `keeps_choices`, the log also keeps every token's experts.
  explicit RoutingLog(bool keeps_choices = false);
  RoutingLog(const RoutingLog&) = delete;
  RoutingLog& operator=(const RoutingLog&) = delete;
  ~RoutingLog();

  /// The routers that have run, by their names.
  const std::map<std::string, Entry>& routers() const { return routers_; }

  /// Sums the counts and the balance losses over the ranks that hold different tokens, which are those of data and
  /// context parallelism. The call is collective, and the ranks must have run the same routers. The sums are exact, so
  /// their order does not matter. The log counts no later pass.
  void sum_over(const Group& group);

  /// DeepSeek-V3's balancing: lowers by `rate` the bias of each expert that has had more than the mean load, and raises
  /// that of each that has had less. Call it once a step, after `sum_over`.
  void update_biases(double rate) const;

 private:
  friend struct RoutingLogAccess;

  bool keeps_choices_;
  std::map<std::string, Entry> routers_;
};

}  // namespace braid
