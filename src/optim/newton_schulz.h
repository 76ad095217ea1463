#pragma once

#include <braid/optim/muon.h>

namespace braid::detail {

/// Moves the singular values of a bfloat16 `matrix` close to 1. Every intermediate matrix is rounded to bfloat16 where
/// `torch.optim.Muon` rounds it. In reproducible mode, the result does not depend on the number of threads.
at::Tensor newton_schulz(const at::Tensor& matrix, const MuonOptions& options);

/// The multiplications of one iteration, for a matrix of that shape.
double newton_schulz_cost(int64_t rows, int64_t columns);

}  // namespace braid::detail
