// The CPU's matrix products: the choice between braid's kernel and LibTorch's BLAS, and the cut among threads.

#include "kernels/cpu/kernels.h"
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

cpu::Factor as_factor(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {matrix.const_data_ptr<float>(), matrix.dim() == 1 ? 0 : matrix.stride(0), matrix.stride(-1)};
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

void tiled_product(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                   const at::Tensor& addend) {
  const int64_t rows = output.size(0);
  const int64_t columns = output.size(1);
  const cpu::Product whole{rows,
                           columns,
                           left.size(1),
                           as_factor(left),
                           as_factor(right),
                           as_factor(addend),
                           output.mutable_data_ptr<float>(),
                           output.stride(0)};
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

at::ScalarType CpuKernels::product_dtype(at::ScalarType dtype) const {
  return cpu::has_bfloat16_products() && !avoids_blas ? dtype : at::kFloat;
}

void CpuKernels::multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                          const at::Tensor& addend) const {
  const int64_t narrower = std::min(left.size(1), right.size(1));
  const int64_t wider = std::max(left.size(1), right.size(1));
  // Many rows repay packing a thin right factor too, such as a LoRA adapter's.
  const bool is_large = std::min(left.size(0), narrower) >= kShortestSide ||
                        (narrower >= kThinnestSide && std::min(left.size(0), wider) >= 4 * kShortestSide);
  if (product_dtype(output.scalar_type()) != at::kFloat) {
    Kernels::multiply(output, left, right, addend);
  } else if (output.scalar_type() != at::kFloat) {
    const at::Tensor wide = at::empty(output.sizes(), at::kFloat);
    multiply(wide, left, right, addend.defined() ? wide.copy_(addend) : addend);
    output.copy_(wide);
  } else if (avoids_blas || (is_large && cpu::product_beats_blas())) {
    tiled_product(output, widen(left), widen(right), addend);
  } else {
    Kernels::multiply(output, widen(left), widen(right), addend);
  }
}

}  // namespace braid::ops::detail
