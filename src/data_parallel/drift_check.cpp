#include "data_parallel/drift_check.h"

#include <braid/error.h>
#include <braid/nn/device.h>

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

/// The bits of a hash, followed by their complements. The ranks differ if any bit is then set in both halves.
at::Tensor fingerprint_of(const at::Tensor& values) {
  const uint64_t hash = hash_of({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  std::vector<uint8_t> bits;
  for (const uint64_t half : {hash, ~hash}) {
    for (int bit = 0; bit < kHashBits; ++bit) bits.push_back((half >> bit) & 1U);
  }
  return at::tensor(bits);
}

}  // namespace

at::Tensor DriftCheck::sample(const Parameters& parameters, const Group& group) {
  constexpr int64_t kIntervalOnGpus = 100;
  if (group.size() == 1) return {};
  if (group.device().is_cpu()) {
    take_samples(parameters, at::kCPU);
    return fingerprint_of(values_);
  }
  if (!outcome_.empty()) {
    downloaded_.wait();
    refuse_drift(std::exchange(outcome_, {})[0], group);
  }
  if (reductions_++ % kIntervalOnGpus != 0) return {};
  take_samples(parameters, group.device());
  outcome_ = {compare(group)};
  downloaded_ = copy_async(outcome_, at::kCPU);
  return {};
}

void DriftCheck::take_samples(const Parameters& parameters, at::Device device) {
  Parameters sampled;
  Tensors elements = {at::zeros({0}, at::dtype(at::kDouble).device(device))};
  for (const Parameter& parameter : parameters) {
    const at::Tensor& box = parameter.local();
    if (!box.requires_grad() || !box.is_floating_point() || box.numel() == 0) continue;
    sampled.push_back(parameter);
    elements.push_back(spread_elements(box.variable_data()).to(device));
  }
  const at::Tensor values = at::cat(elements).to(at::kDouble);
  changes_ = !sampled.empty() && sampled == sampled_ ? values - values_ : values;
  values_ = values;
  sampled_ = std::move(sampled);
}

void DriftCheck::check(const at::Tensor& fingerprints, const Group& group) const {
  const Tensors halves = fingerprints.chunk(2);
  if (halves[0].logical_and(halves[1]).any().item<bool>()) refuse_drift(compare(group), group);
}

at::Tensor DriftCheck::compare(const Group& group) const {
  constexpr double kShareOfChange = 1e-3;
  const at::Tensor roundings = at::empty_like(values_);
  for (int64_t i = 0; i < std::ssize(sampled_); ++i)
    roundings.narrow(0, i * kSamples, kSamples).fill_(rounding_of(sampled_[i].local().scalar_type()));
  const at::Tensor slack = (values_.abs() * roundings) + (kShareOfChange * changes_.abs());
  const at::Tensor bounds = at::stack({changes_ - slack, -(changes_ + slack)});
  group.all_reduce(bounds, Reduce::Max).wait();
  return bounds[0] > -bounds[1];
}

void DriftCheck::refuse_drift(const at::Tensor& apart, const Group& group) const {
  const at::Tensor places = apart.nonzero();
  if (places.numel() == 0) return;
  throw UsageError(
      "the replicas on '{}' have different values of '{}'. Every rank must load the same weights and take the same "
      "update: all-reduce a loss before it drives a scheduler such as ReduceLROnPlateau. If the replicas are meant to "
      "differ, as under an Embedding's max_norm, use DataParallel with check_replicas = false",
      group.name(), sampled_[places[0].item<int64_t>() / kSamples].name());
}

}  // namespace braid::detail
