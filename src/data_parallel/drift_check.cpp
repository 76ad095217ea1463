#include "data_parallel/drift_check.h"

#include <braid/error.h>

#include "support/checksum.h"

#include <ATen/ATen.h>

namespace braid::detail {
namespace {

constexpr int64_t kSamples = 4;
constexpr int kHashBits = 32;

/// Elements from all over the tensor, without a copy if it is dense.
at::Tensor spread_elements(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  return dense.as_strided({kSamples}, {(dense.numel() - 1) / (kSamples - 1)});
}

double rounding_of(at::ScalarType dtype) { return dtype == at::kBFloat16 || dtype == at::kHalf ? 0x1p-6 : 0x1p-22; }

}  // namespace

// Sampling weights on a GPU makes the host wait for it.
bool DriftCheck::is_due(const Group& group) {
  constexpr int64_t kIntervalOnGpus = 100;
  return group.size() > 1 && (group.device().is_cpu() || reductions_++ % kIntervalOnGpus == 0);
}

// The bits of a hash are followed by their complements. The ranks differ if any bit is then set in both halves.
at::Tensor DriftCheck::sample(const Parameters& parameters) {
  Parameters sampled;
  Tensors elements;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& box = parameter.local();
    if (!box.requires_grad() || !box.is_floating_point() || box.numel() == 0) continue;
    sampled.push_back(parameter);
    elements.push_back(spread_elements(box.variable_data()).to(sampled.front().local().device()));
  }
  const at::Tensor values = sampled.empty() ? at::zeros({0}, at::kDouble) : at::cat(elements).to(at::kCPU, at::kDouble);
  changes_ = !sampled.empty() && sampled == sampled_ ? values - values_ : values;
  values_ = values;
  sampled_ = std::move(sampled);

  const uint64_t hash = hash_of({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  std::vector<uint8_t> bits;
  for (const uint64_t half : {hash, ~hash}) {
    for (int bit = 0; bit < kHashBits; ++bit) bits.push_back((half >> bit) & 1U);
  }
  return at::tensor(bits);
}

void DriftCheck::check(const at::Tensor& fingerprints, const Group& group) const {
  constexpr double kShareOfChange = 1e-3;
  const Tensors halves = fingerprints.chunk(2);
  if (!halves[0].logical_and(halves[1]).any().item<bool>()) return;

  std::vector<double> roundings;
  for (const Parameter& parameter : sampled_)
    roundings.insert(roundings.end(), kSamples, rounding_of(parameter.local().scalar_type()));
  const at::Tensor slack = (values_.abs() * at::tensor(roundings)) + (kShareOfChange * changes_.abs());
  const at::Tensor bounds = at::stack({changes_ - slack, -(changes_ + slack)});
  group.all_reduce(bounds, Reduce::Max).wait();
  const at::Tensor apart = (bounds[0] > -bounds[1]).nonzero();
  if (apart.numel() == 0) return;
  throw UsageError(
      "the replicas on '{}' have different values of '{}'. Every rank must load the same weights and take the same "
      "update: all-reduce a loss before it drives a scheduler such as ReduceLROnPlateau. If the replicas are meant to "
      "differ, as under an Embedding's max_norm, use DataParallel with check_replicas = false",
      group.name(), sampled_[apart[0].item<int64_t>() / kSamples].name());
}

}  // namespace braid::detail
