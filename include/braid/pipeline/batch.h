#pragma once

/// \file
/// A step's data, and how it is cut into microbatches.

#include <braid/nn/layer.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace braid {

/// The data of a step or of a microbatch. A rank may leave out the tensors that none of its stages uses.
struct Batch {
  Tensors inputs;      ///< The first layer's inputs.
  Tensors targets;     ///< The loss function's second argument.
  NamedTensors named;  ///< The named inputs, which layers of any stage may read.
};

/// The dimension along which a tensor is cut into microbatches, or `kReplicate` for a whole copy in each.
using SplitDim = std::optional<int64_t>;
/// The `SplitDim` of a tensor that every microbatch gets whole.
inline constexpr SplitDim kReplicate = std::nullopt;

/// How each tensor of a batch is cut. A tensor that is not listed is cut along dimension 0, or is
/// replicated if it is a scalar.
struct BatchSplit {
  std::vector<SplitDim> inputs;           ///< The dimension for each of `Batch::inputs`, in order.
  std::vector<SplitDim> targets;          ///< The dimension for each of `Batch::targets`, in order.
  std::map<std::string, SplitDim> named;  ///< The dimension for each of `Batch::named`, by name.
};

/// Cuts a batch into `count` microbatches of views. Where the microbatches cannot be equal, the first ones have
/// one sample more.
std::vector<Batch> split_batch(const Batch& batch, int count, const BatchSplit& how = {});

/// Makes one output from the values that it has in each microbatch.
using Merge = std::function<at::Tensor(const Tensors& microbatches)>;

/// The `Merge` that undoes a cut along `dim`.
Merge concatenate(int64_t dim);

/// Merges output i of the microbatches by `how[i]`. An output without a `Merge` is joined along dimension 0, or is
/// stacked if it is a scalar.
Tensors merge_outputs(const std::vector<Tensors>& microbatches, const std::vector<Merge>& how = {});

namespace detail {

/// The samples in a batch: the length of the tensors that `how` cuts, or 0 if there is none.
int64_t samples(const Batch& batch, const BatchSplit& how);

}  // namespace detail
}  // namespace braid
