#pragma once

/// \file
/// What a plan of tensor parallelism can do to a module. A `Distribution` in a style is that of the module's first
/// input or of its first output.

#include <braid/nn/hooked.h>
#include <braid/nn/parameter.h>
#include <braid/tensor_parallel/partition.h>
#include <braid/tensor_parallel/redistribute.h>

#include <functional>
#include <string>
#include <vector>

namespace braid {

class Layer;

/// A module that a plan names, and what a style may do to that module.
struct StyleSite {
  std::string name;           ///< The module's name in the whole model.
  torch::nn::Module& module;  ///< The module that the style changes.

  /// The ranks that divide the module. Collectives on this handle carry `name`, so ranks that run different modules
  /// throw an error that names both.
  Group group;

  /// Puts a hook around the module's `forward`. The module must be a layer's own, or be `Hookable`.
  std::function<void(Hookable::Hook hook)> wrap;

  /// Cuts one of the module's parameters down to this rank's part of a dimension, and returns that part. A
  /// weight's LoRA adapter is cut with it.
  std::function<Range(const Parameter& parameter, int64_t dim, const Partition& partition)> shard;
};

/// A way to parallelize one module. Any type with a member `void apply(const StyleSite&) const` is a style, as those
/// below are. A style that leaves the model's first output sharded declares `static constexpr bool kShardsOutput =
/// true`. A style whose ranks hold different tokens, as those of context and expert parallelism do, declares `static
/// constexpr bool kSplitsTokens = true`. A style that changes what later layers see also has a member `void
/// apply_onwards(const Layers&, const Group&) const`, which gets the layers from the first that the style's pattern
/// names to the model's last.
class Style {
 public:
  /// Holds a copy of any type that is a style.
  template <typename S>
    requires requires(const S& style, const StyleSite& site) { style.apply(site); }
  Style(const S& style)  // NOLINT(google-explicit-constructor)
      : apply_([style](const StyleSite& site) { style.apply(site); }) {
    if constexpr (requires { &S::apply_onwards; }) apply_onwards_ = std::bind_front(&S::apply_onwards, style);
    if constexpr (requires { S::kShardsOutput; }) shards_output_ = S::kShardsOutput;
    if constexpr (requires { S::kSplitsTokens; }) splits_tokens_ = S::kSplitsTokens;
  }

  /// Calls the style's `apply`.
  void operator()(const StyleSite& site) const { apply_(site); }
  /// Calls the style's `apply_onwards`, if it has one.
  void apply_onwards(const std::vector<Layer>& layers, const Group& group) const {
    if (apply_onwards_) apply_onwards_(layers, group);
  }
  /// The style's `kShardsOutput`, or false if it declares none.
  bool shards_output() const { return shards_output_; }
  /// The style's `kSplitsTokens`, or false if it declares none.
  bool splits_tokens() const { return splits_tokens_; }

 private:
  std::function<void(const StyleSite&)> apply_;
  std::function<void(const std::vector<Layer>&, const Group&)> apply_onwards_;
  bool shards_output_ = false;
  bool splits_tokens_ = false;
};

/// A linear module keeps some of its output features, which are rows of `weight` and of `bias`. The module's input is
/// replicated. Its output is sharded along the last dimension, unless `gather_output` is set.
struct Colwise {
  Partition partition = even_part;  ///< Which output features each rank keeps.
  bool gather_output = false;       ///< Whether every rank gets the whole output, by an all-gather.

  /// Cuts the weight and the bias. Only `gather_output` adds a hook.
  void apply(const StyleSite& site) const;
};

/// A linear module keeps some of its input features, which are columns of `weight`. Those features must be the ones
/// that the `Colwise` modules before it keep. The ranks' products are summed, and then `bias` is added.
struct Rowwise {
  Partition partition = even_part;    ///< Which input features each rank keeps.
  Distribution output = kReplicated;  ///< How the sum is left: whole on every rank, or sharded.

  /// Cuts the weight, and adds the hook that sums the ranks' products.
  void apply(const StyleSite& site) const;
};

/// An embedding keeps some of its rows, and the ranks' lookups are summed.
struct VocabularyParallel {
  Distribution output = kReplicated;  ///< How the sum is left: whole on every rank, or sharded.

  /// Cuts the weight by rows, and adds the hook that looks up only this rank's tokens.
  void apply(const StyleSite& site) const;
};

/// The output head keeps some of its classes. The model returns only their logits, for `parallel_cross_entropy`. A head
/// that is a `VocabularyShard` may return the loss instead.
struct LossParallel {
  static constexpr bool kShardsOutput = true;  ///< Tells `parallelize` not to expect a whole output from the model.

  /// Cuts the head as `Colwise` does, and tells a `VocabularyShard` which rows it has.
  void apply(const StyleSite& site) const;
};

/// A norm runs on a shard along `dim`, which it does not normalise over, and its output is gathered.
struct SequenceParallel {
  int64_t dim = 1;               ///< The dimension of the input that is sharded, usually the sequence.
  bool input_is_sharded = true;  ///< Whether the input arrives as a shard. Otherwise it arrives whole, and is cut.
  bool fixed_length = false;     ///< Whether the shards are a `sharded_sequence`.

  /// Adds the hook that gives the norm a shard and gathers its output.
  void apply(const StyleSite& site) const;
};

/// An RMSNorm whose input is the output of a `Colwise` module with the same partition keeps that part of its `weight`.
/// The ranks sum one number for each row, so that the mean of the squares is over all features. `eps` is the norm's
/// own.
struct ShardedRmsNorm {
  Partition partition = even_part;  ///< The partition of the `Colwise` module before the norm.
  double eps = 0;                   ///< The norm's own epsilon, which must be positive.

  /// Cuts the weight, and adds the hook that corrects the norm's divisor.
  void apply(const StyleSite& site) const;
};

/// A `braid::Dropout` whose input is a shard along `dim` draws that part of the whole tensor's mask.
struct ShardedDropout {
  int64_t dim = 1;  ///< The dimension of the input that is sharded.

  /// Tells the module where its shard begins, through `DropoutImpl::set_locator`.
  void apply(const StyleSite& site) const;
};

/// Calls `redistribute` on the module's first input.
struct RedistributeInput {
  Distribution from;  ///< How the ranks hold the input that the caller passes.
  Distribution to;    ///< How the ranks hold the input that the module gets.

  /// Adds the hook that converts the input.
  void apply(const StyleSite& site) const;
};

/// Calls `redistribute` on the module's first output.
struct RedistributeOutput {
  Distribution from;  ///< How the ranks hold the output that the module returns.
  Distribution to;    ///< How the ranks hold the output that the caller gets.

  /// Adds the hook that converts the output.
  void apply(const StyleSite& site) const;
};

}  // namespace braid
