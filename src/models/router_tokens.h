#pragma once

// A router's tokens and their sequences, which context parallelism may have divided among ranks.

#include <braid/models/router.h>

namespace braid::detail {

/// Checks the arguments of the router `name`, and returns the `inputs` for the tokens of `input`, on its device.
RouterInputs inputs_of_own_tokens(const std::string& name, const at::Tensor& input, int64_t dim, RouterInputs inputs);

/// Turns counts over this rank's tokens of each sequence into counts over the whole sequence.
at::Tensor sum_over_sequence(const at::Tensor& counts);

/// Multiplies each element of `input` [batch, seq, dim] by a number from `1 - jitter` to `1 + jitter`, which is a
/// function of `stream`, the sample's key and the element's place in the whole sequence.
at::Tensor with_jitter(const at::Tensor& input, double jitter, const at::Tensor& keys, const std::string& stream);

}  // namespace braid::detail
