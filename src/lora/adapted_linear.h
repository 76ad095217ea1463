#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace braid::ops::detail {

/// The adapters of the weights of one `packed_linear`.
struct LowRankTerms {
  std::vector<at::Tensor> downs;  ///< Each distinct A, [rank, in].
  std::vector<at::Tensor> ups;    ///< The B of each weight that has an adapter, [out, rank].
  std::vector<int64_t> down_of;   ///< For each weight, the index of its A, or -1 if it has no adapter.
  std::vector<at::Tensor> masks;  ///< Empty, or for each A the elements of the input that dropout keeps.
  double scale = 1;               ///< The factor of the adapters' outputs, with that of dropout.
};

/// Returns `packed_linear(input, weights, bias) + residual`, plus the outputs of the adapters. The bias and the
/// residual may be undefined.
at::Tensor adapted_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias,
                          const at::Tensor& residual, const LowRankTerms& terms);

}  // namespace braid::ops::detail
