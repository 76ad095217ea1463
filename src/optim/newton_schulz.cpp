#include "optim/newton_schulz.h"

#include "ops/kernels.h"

#include <algorithm>

namespace braid::detail {

namespace {

/// `at::addmm` in bfloat16. On a CPU without bfloat16 instructions, LibTorch's product is many times slower than
/// braid's.
at::Tensor addmm(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right, double beta, double alpha) {
  const ops::detail::Kernels* kernels = left.is_cpu() ? ops::detail::kernels_for(left) : nullptr;
  if (kernels == nullptr) return addend.defined() ? at::addmm(addend, left, right, beta, alpha) : at::mm(left, right);
  const at::Tensor product = left.new_empty({left.size(0), right.size(1)}, at::kFloat);
  kernels->multiply(product, left, right, {});
  if (addend.defined()) product.mul_(alpha).add_(addend.to(at::kFloat).mul_(beta));
  return product.to(at::kBFloat16);
}

}  // namespace

at::Tensor newton_schulz(const at::Tensor& matrix, const MuonOptions& options) {
  const auto [a, b, c] = options.ns_coefficients;
  // The Gram matrix is the smaller of the two that the matrix has.
  const bool is_tall = matrix.size(0) > matrix.size(1);
  const at::Tensor norm = ops::sum_of_squares(matrix).sqrt().to(at::kBFloat16).clamp_min(options.eps);
  at::Tensor x = (is_tall ? matrix.t() : matrix).div(norm).contiguous();
  for (int64_t step = 0; step < options.ns_steps; ++step) {
    const at::Tensor gram = addmm({}, x, x.t(), 0, 1);
    x = addmm(x, addmm(gram, gram, gram, b, c), x, a, 1);
  }
  return is_tall ? x.t() : x;
}

double newton_schulz_cost(int64_t rows, int64_t columns) {
  const auto least = static_cast<double>(std::min(rows, columns));
  return least * least * ((2 * static_cast<double>(std::max(rows, columns))) + least);
}

}  // namespace braid::detail
