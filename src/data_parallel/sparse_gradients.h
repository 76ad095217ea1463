#pragma once

// A sparse embedding's gradient has only the rows that were looked up. The ranks exchange those rows, where an
// all-reduce would send the whole table.

#include <braid/comm/group.h>
#include <braid/nn/parameter.h>

#include <memory>
#include <vector>

namespace braid::detail {

/// Whether the gradient is sparse, with an index for each of its rows.
bool has_rows(const at::Tensor& gradient);

/// The weights of the `Embedding`s and `EmbeddingBag`s, at any depth, that have the option `sparse`.
Tensors sparse_tables(const std::vector<std::shared_ptr<torch::nn::Module>>& modules);

/// For each parameter, the sum over the ranks of `scale` times its gradient, as a coalesced sparse tensor. Each of
/// `gradients` either `has_rows` or is undefined. A rank whose `scale` is 0 sends nothing. The call is collective.
Tensors sum_rows(const Parameters& parameters, Tensors gradients, double scale, const Group& group);

}  // namespace braid::detail
