// The CPU's matrix products: the choice between braid's kernel and LibTorch's BLAS, and the cut among threads.

#include "kernels/cpu/processor.h"
#include "kernels/cpu/product.h"
#include "ops/cpu_kernels.h"
#include "ops/dispatch.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <span>

namespace braid::ops::detail {
namespace {

/// A side below this length is too short to repay packing the factors, or giving it a thread.
constexpr int64_t kShortestSide = 32;
constexpr int64_t kThinnestSide = 8;

std::atomic<bool> avoids_blas = false;
std::atomic<std::optional<cpu::Arithmetic>> overridden_arithmetic;

/// A row, a matrix, or the first of a stack of matrices.
cpu::Factor as_factor(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {elements_of(matrix), matrix.dim() == 1 ? 0 : matrix.stride(-2), matrix.stride(-1)};
}

cpu::Product product_of(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                        const at::Tensor& addend) {
  TORCH_INTERNAL_ASSERT(left.scalar_type() == right.scalar_type());
  return {output.size(-2),
          output.size(-1),
          left.size(1),
          as_factor(left),
          as_factor(right),
          as_factor(addend),
          {elements_of(output), output.stride(-2), 1},
          arithmetic_for(left.scalar_type())};
}

int64_t work_of(const cpu::Product& product) { return product.rows * product.columns * product.depth; }

/// Cuts a product into at most `count` pieces that are nearly square. The cut does not change the result, since the
/// kernel sums an element's terms in one order.
void add_pieces(std::vector<cpu::Product>& pieces, const cpu::Product& whole, int64_t count) {
  const auto perimeter = [&](int64_t down) { return whole.rows / down + whole.columns / (count / down); };
  int64_t best = 1;
  for (int64_t down = 2; down <= count; ++down) {
    if (count % down == 0 && perimeter(down) < perimeter(best)) best = down;
  }
  const int64_t height = at::ceil_div(whole.rows, best * kShortestSide) * kShortestSide;
  const int64_t width = at::ceil_div(whole.columns, count / best * kShortestSide) * kShortestSide;
  for (int64_t top = 0; top < whole.rows; top += height) {
    for (int64_t first = 0; first < whole.columns; first += width) {
      pieces.push_back(
          whole.part(top, first, std::min(height, whole.rows - top), std::min(width, whole.columns - first)));
    }
  }
}

/// Runs independent products in one parallel loop. A single product gives each thread one piece. Several are of uneven
/// sizes, so the large ones are cut further, and each thread takes the largest piece that is left when it is free.
void run_products(std::span<const cpu::Product> products) {
  constexpr int64_t kPiecesOfAThread = 4;
  const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  const int64_t wanted = threads == 1 || products.size() == 1 ? threads : threads * kPiecesOfAThread;
  const int64_t work = std::transform_reduce(products.begin(), products.end(), int64_t{0}, std::plus(), work_of);
  std::vector<cpu::Product> pieces;
  for (const cpu::Product& whole : products) add_pieces(pieces, whole, at::ceil_div(work_of(whole) * wanted, work));
  if (pieces.empty()) return;
  std::ranges::stable_sort(pieces, std::greater(), work_of);
  const auto count = std::ssize(pieces);
  std::atomic<int64_t> next = 0;
  parallel_each(std::min(threads, count), at::ceil_div(work, std::min(threads, count)), [&](int64_t /*thread*/) {
    for (int64_t piece = next++; piece < count; piece = next++) cpu::product(pieces[piece]);
  });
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
  run_products(std::array{product_of(output, left, right, addend)});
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

void CpuKernels::multiply_groups(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                                 const RowGroups& groups, bool adds) const {
  cpu::Product rest = product_of(output, left, right, adds ? output : at::Tensor());
  std::vector<cpu::Product> products;
  for (const int64_t size : groups.sizes) {
    if (size > 0) products.push_back(rest.part(0, 0, size, rest.columns));
    rest = rest.part(size, 0, rest.rows - size, rest.columns);
    rest.right.data = rest.right.data + right.stride(0);
  }
  run_products(products);
  if (!adds && rest.rows > 0) output.slice(0, -rest.rows).zero_();
}

void CpuKernels::sum_over_groups(const at::Tensor& total, const at::Tensor& left, const at::Tensor& right,
                                 const RowGroups& groups, bool adds) const {
  cpu::Product next = product_of(total, left.t(), right, {});
  std::vector<cpu::Product> products;
  for (const int64_t size : groups.sizes) {
    next.depth = size;
    if (adds) next.addend = {next.output.data, next.output.row_stride, 1};
    if (size > 0) products.push_back(next);
    if (size == 0 && !adds) std::memset(next.output.data.as<char>(), 0, total.nbytes() / total.size(0));
    next.left = next.left.from(0, size);
    next.right = next.right.from(size, 0);
    next.output.data = next.output.data + total.stride(0);
  }
  run_products(products);
}

}  // namespace braid::ops::detail
