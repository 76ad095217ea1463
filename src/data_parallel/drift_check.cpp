#include "data_parallel/drift_check.h"

#include <braid/error.h>

#include <ATen/ATen.h>

namespace braid::detail {
namespace {

constexpr int64_t kSamples = 4;

/// Elements from all over the tensor, without a copy if it is dense.
at::Tensor spread_elements(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  return dense.as_strided({kSamples}, {(dense.numel() - 1) / (kSamples - 1)});
}

double rounding_of(at::ScalarType dtype) { return dtype == at::kBFloat16 || dtype == at::kHalf ? 0x1p-6 : 0x1p-22; }

}  // namespace

at::Tensor DriftCheck::sample(const Parameters& parameters) {
  constexpr double kShareOfChange = 1e-3;
  Parameters sampled;
  Tensors elements;
  std::vector<double> roundings;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& box = parameter.local();
    if (!box.requires_grad() || !box.is_floating_point() || box.numel() == 0) continue;
    sampled.push_back(parameter);
    elements.push_back(spread_elements(box.variable_data()).to(sampled.front().local().device()));
    roundings.insert(roundings.end(), kSamples, rounding_of(box.scalar_type()));
  }
  if (sampled.empty()) return at::zeros({2, 0}, at::kDouble);

  const at::Tensor values = at::cat(elements).to(at::kCPU, at::kDouble);
  const at::Tensor change = sampled == sampled_ ? values - values_ : values;
  const at::Tensor slack = (values.abs() * at::tensor(roundings)) + (kShareOfChange * change.abs());
  sampled_ = std::move(sampled);
  values_ = values;
  return at::stack({change - slack, -(change + slack)});
}

void DriftCheck::check(const at::Tensor& maxima, const Group& group) const {
  const at::Tensor apart = (maxima[0] > -maxima[1]).nonzero();
  if (apart.numel() == 0) return;
  throw UsageError(
      "the replicas on '{}' have different values of '{}'. Every rank must load the same weights and take the same "
      "update: all-reduce a loss before it drives a scheduler such as ReduceLROnPlateau. If the replicas are meant to "
      "differ, set DataParallelOptions::check_replicas to false",
      group.name(), sampled_[apart[0].item<int64_t>() / kSamples].name());
}

}  // namespace braid::detail
