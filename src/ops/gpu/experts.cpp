// A mixture of experts on a GPU: LibTorch's grouped product, and braid's kernels that move rows.
//
// `_grouped_mm` is one kernel only where `has_grouped_kernel`. Elsewhere it reads the groups on the host in every call,
// so the base class's loop serves better: it reads them once, and adds straight to a float32 gradient. The kernel needs
// addresses and strides that are multiples of 16 bytes. It writes nothing to the rows behind the last group, and on
// some GPUs nothing to the sum over an empty group. Groups may have any size as long as no factor is contiguous along
// them.

#include <braid/comm/gpus.h>

#include "gpu/launch.h"
#include "ops/dispatch.h"
#include "ops/gpu/kernels.h"
#include "ops/plain_experts.h"
#include "ops/segments.h"

#include <ATen/ATen.h>

namespace braid::ops::detail {
namespace {

/// A factor as the grouped kernel takes it: itself if it can, or else a copy whose widths are padded with zeros.
at::Tensor aligned_factor(const at::Tensor& factor) {
  if (factor.stride(-1) != 1 && factor.dim() == 3 && factor.stride(1) == 1) return aligned_factor(factor.mT()).mT();
  const int64_t unit = 16 / factor.element_size();
  std::vector<int64_t> sizes = factor.sizes().vec();
  for (int64_t& size : std::span(sizes).subspan(1)) size = at::round_up(size, unit);
  const auto is_whole = [&](int64_t length) { return length % unit == 0; };
  if (factor.sizes() == sizes && factor.stride(-1) == 1 && factor.stride(-2) >= factor.size(-1) &&
      is_whole(factor.storage_offset()) && is_whole(factor.stride(0)) && is_whole(factor.stride(-2))) {
    return factor;
  }
  at::Tensor padded = factor.new_zeros(sizes);
  padded.as_strided(factor.sizes(), padded.strides()).copy_(factor);
  return padded;
}

at::Tensor flat_operand(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

}  // namespace

bool has_grouped_kernel(at::Device device, at::ScalarType dtype, int64_t experts) {
  constexpr int kHopper = 9;
  constexpr int kBlackwell = 10;
  constexpr int64_t kTooManyGroups = 1024;
  const int generation = gpu_generation(device);
  return dtype == at::kBFloat16 && experts < kTooManyGroups && (generation == kHopper || generation == kBlackwell);
}

RowGroups GpuKernels::row_groups(const at::Tensor& counts, const at::Tensor& matrix) const {
  const int64_t rows = matrix.size(0);
  if (!has_grouped_kernel(matrix.device(), matrix.scalar_type(), counts.numel()) || rows > INT32_MAX ||
      !gpu_checks().grouped_products.passes(matrix.device())) {
    return Kernels::row_groups(counts, matrix);
  }
  if (counts.is_cpu()) plain::group_sizes(counts, rows);
  const at::Tensor sizes = counts.is_cpu() ? send_to(counts, matrix.device()) : counts;
  const at::Tensor ends = sizes.cumsum(0, at::kInt);
  if (!counts.is_cpu()) {
    at::_assert_async((ends <= rows).logical_and_(sizes >= 0).all(),
                      "grouped_linear's counts must be 0 or more, and sum to at most its rows");
  }
  return {.ends = ends,
          .is_empty = (sizes == 0).view({-1, 1, 1}),
          .is_behind = (at::arange(rows, ends.options()) >= ends[-1]).unsqueeze(1)};
}

void GpuKernels::multiply_groups(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                                 const RowGroups& groups, bool adds) const {
  if (!groups.ends.defined()) return Kernels::multiply_groups(output, left, right, groups, adds);
  const at::Tensor product =
      at::_grouped_mm(aligned_factor(left), aligned_factor(right), groups.ends).narrow(1, 0, output.size(1));
  at::Tensor written = output;
  adds ? written.add_(product.masked_fill_(groups.is_behind, 0))
       : at::where_out(written, groups.is_behind, product.new_zeros({}), product);
}

void GpuKernels::sum_over_groups(const at::Tensor& total, const at::Tensor& left, const at::Tensor& right,
                                 const RowGroups& groups, bool adds) const {
  if (!groups.ends.defined()) return Kernels::sum_over_groups(total, left, right, groups, adds);
  const at::Tensor product = at::_grouped_mm(aligned_factor(left).t(), aligned_factor(right), groups.ends)
                                 .narrow(1, 0, total.size(1))
                                 .narrow(2, 0, total.size(2))
                                 .masked_fill_(groups.is_empty, 0);
  adds ? total.add_(product) : total.copy_(product);
}

at::Tensor GpuKernels::sum_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                                   const at::Tensor& residual) const {
  if (!can_launch(gpu_checks().indexed_rows, rows)) return Kernels::sum_rows_at(rows, places, weights, residual);
  const at::Tensor terms = rows.contiguous();
  const at::Tensor addends = flat_operand(residual);
  at::Tensor output = rows.new_empty({places.size(0), rows.size(1)});
  gpu::Launch launch;
  launch.run(cuda::SumRowsAt{.format = gpu::format_of({terms, addends, output}),
                             .tokens = places.size(0),
                             .count = static_cast<int>(places.size(1)),
                             .width = static_cast<int>(rows.size(1)),
                             .row_count = rows.size(0),
                             .rows = launch.reads(terms),
                             .places = launch.reads<int64_t>(places.contiguous()),
                             .weights = launch.reads<float>(flat_operand(weights)),
                             .residual = launch.reads(addends),
                             .output = launch.writes(output)});
  return output;
}

at::Tensor GpuKernels::dot_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& others) const {
  if (!can_launch(gpu_checks().indexed_rows, rows)) return Kernels::dot_rows_at(rows, places, others);
  const at::Tensor firsts = rows.contiguous();
  const at::Tensor seconds = others.contiguous();
  at::Tensor dots = rows.new_empty(places.sizes(), at::kFloat);
  gpu::Launch launch;
  launch.run(cuda::DotRowsAt{.format = gpu::format_of({firsts, seconds}),
                             .tokens = places.size(0),
                             .count = static_cast<int>(places.size(1)),
                             .width = static_cast<int>(rows.size(1)),
                             .row_count = rows.size(0),
                             .rows = launch.reads(firsts),
                             .places = launch.reads<int64_t>(places.contiguous()),
                             .others = launch.reads(seconds),
                             .dots = launch.writes<float>(dots)});
  return dots;
}

}  // namespace braid::ops::detail
