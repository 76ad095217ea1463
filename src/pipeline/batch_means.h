#pragma once

// A mean cross-entropy divides by the number of targets that it does not ignore, or by the sum of their class weights.
// Microbatches differ in that divisor, so their means do not add up to the batch's by their shares of the samples.
// While a stage or the loss function runs, `BatchMeans` intercepts LibTorch's cross-entropy and NLL operators, and has
// each divide by the microbatch's share of the whole batch's divisor. Any sum of such terms and of plain means then
// adds up exactly.
//
// Where the operator's targets are not found in the batch, each microbatch takes its own divisor for such a share. That
// is right if they all arrive at the same total, which is checked for every call.

#include <braid/pipeline/batch.h>

#include "autograd/forward_context.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <optional>
#include <utility>

namespace braid::detail {

/// The means of one step's microbatches.
class BatchMeans {
 public:
  static constexpr int kLossFunction = -1;

  /// `microbatches` must outlive this.
  explicit BatchMeans(const std::vector<Batch>& microbatches) : microbatches_(microbatches) {}

  /// Runs `function` on a microbatch that has that `share` of the samples. `caller` is a stage, or `kLossFunction`.
  void run(int caller, int microbatch, double share, c10::function_ref<void()> function);

  /// Ends the step. Throws a UsageError if its microbatches' losses may not add up to the whole batch's.
  void check() const;

 private:
  /// Which of a microbatch's tensors an operator was given as its targets.
  struct Source {
    size_t index = 0;      ///< The targets come first, then the named inputs, and then the inputs.
    bool shifted = false;  ///< Without the first position, as the labels of a language model are used.

    at::Tensor in(const Batch& microbatch) const;
    auto operator<=>(const Source&) const = default;
  };

  /// All that a divisor depends on, if its targets are the batch's.
  struct Basis {
    std::optional<Source> source;
    int64_t ignored = 0;
    at::Tensor class_weights;
    int64_t weights_version = 0;

    bool gives_same_total(const Basis& other) const;
  };
  /// What the microbatches have taken for the batch's divisor in one call of one caller.
  struct Totals {
    Tensors values;
    Basis first;
    bool may_differ = false;  // Only then are the values compared, which makes the host wait for a GPU.
  };

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);
  static std::optional<Source> source_of(const Batch& microbatch, const at::Tensor& targets, int64_t ignored);
  at::Tensor divisor(const NextMean& mean, const at::Tensor& targets, const at::Tensor& class_weights, int64_t ignored);
  void check_loss_without_a_mean() const;

  const std::vector<Batch>& microbatches_;
  std::map<int, double> shares_;  // Of the microbatches that have run.
  bool ran_loss_function_ = false;
  std::map<Source, at::Tensor> whole_;  // The targets of all microbatches, joined.
  std::map<std::pair<int, int>, Totals> totals_;
};

}  // namespace braid::detail
