// The CPU's matrix products: the choice between braid's kernel and LibTorch's BLAS, and the cut among threads.

#include "kernels/cpu/processor.h"
#include "kernels/cpu/product.h"
#include "ops/cpu_kernels.h"
#include "ops/dispatch.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <utility>

namespace braid::ops::detail {
namespace {

/// A side below this length is too short to repay packing the factors, or giving it a thread.
constexpr int64_t kShortestSide = 32;
constexpr int64_t kThinnestSide = 8;

std::atomic<bool> avoids_blas = false;
std::atomic<std::optional<cpu::Arithmetic>> overridden_arithmetic;

cpu::Factor as_factor(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {elements_of(matrix), matrix.dim() == 1 ? 0 : matrix.stride(0), matrix.stride(-1)};
}

/// Into how many runs of rows and of columns to cut a product, so that each thread gets a piece that is nearly square.
/// The cut does not change the result, since the kernel sums an element's terms in one order.
std::pair<int64_t, int64_t> thread_grid(int64_t rows, int64_t columns) {
  const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  const auto perimeter = [&](int64_t down) { return rows / down + columns / (threads / down); };
  int64_t best = 1;
  for (int64_t down = 2; down <= threads; ++down) {
    if (threads % down == 0 && perimeter(down) < perimeter(best)) best = down;
  }
  return {best, threads / best};
}

}  // namespace

void avoid_blas(bool avoids) { avoids_blas = avoids; }

void override_arithmetic(std::optional<cpu::Arithmetic> arithmetic) { overridden_arithmetic = arithmetic; }

cpu::Arithmetic arithmetic_for(at::ScalarType dtype) {
  if (dtype == at::kFloat || avoids_blas) return cpu::Arithmetic::Float32;
  // On Intel's processors, the instruction for pairs is no faster than two for float32.
  const bool pairs = cpu::has_bfloat16_products() && cpu::product_beats_blas();
  return overridden_arithmetic.load().value_or(pairs ? cpu::Arithmetic::Bfloat16Pairs : cpu::Arithmetic::Float32);
}

void tiled_product(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                   const at::Tensor& addend) {
  TORCH_INTERNAL_ASSERT(left.scalar_type() == right.scalar_type());
  const int64_t rows = output.size(0);
  const int64_t columns = output.size(1);
  const cpu::Product whole{rows,
                           columns,
                           left.size(1),
                           as_factor(left),
                           as_factor(right),
                           as_factor(addend),
                           {elements_of(output), output.stride(0), 1},
                           arithmetic_for(left.scalar_type())};
  const auto grid = thread_grid(rows, columns);
  const int64_t height = at::ceil_div(rows, grid.first * kShortestSide) * kShortestSide;
  const int64_t width = at::ceil_div(columns, grid.second * kShortestSide) * kShortestSide;
  const int64_t across = at::ceil_div(columns, width);
  parallel_each(at::ceil_div(rows, height) * across, height * width * whole.depth, [&](int64_t piece) {
    const int64_t top = piece / across * height;
    const int64_t first = piece % across * width;
    cpu::product(whole.part(top, first, std::min(height, rows - top), std::min(width, columns - first)));
  });
}

void CpuKernels::multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                          const at::Tensor& addend) const {
  const int64_t narrower = std::min(left.size(1), right.size(1));
  const int64_t wider = std::max(left.size(1), right.size(1));
  // Many rows repay packing a thin right factor too, such as a LoRA adapter's.
  const bool is_large = std::min(left.size(0), narrower) >= kShortestSide ||
                        (narrower >= kThinnestSide && std::min(left.size(0), wider) >= 4 * kShortestSide);
  const bool blas_has_dtype = left.scalar_type() == at::kFloat || cpu::has_bfloat16_products();
  // LibTorch rounds a product of bfloat16 before it adds that to a float32 sum, which only AMX's speed makes up for.
  const bool is_mixed = output.scalar_type() != left.scalar_type();
  if (avoids_blas || !blas_has_dtype || ((is_large || is_mixed) && cpu::product_beats_blas()))
    return tiled_product(output, left, right, addend);
  Kernels::multiply(output, left, right, addend);
}

}  // namespace braid::ops::detail
