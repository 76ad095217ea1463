#include <braid/error.h>
#include <braid/nn/dropout.h>

#include "autograd/forward_context.h"
#include "nn/random_bits.h"
#include "ops/dispatch.h"
#include "ops/sequence_split.h"
#include "support/random.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/library.h>

#include <cmath>

namespace braid {
namespace {

using detail::random_bits_of;

at::Tensor kept_on_device(const at::Tensor& keys, at::IntArrayRef shape, at::IntArrayRef offsets, int64_t stream,
                          uint64_t threshold) {
  at::Tensor bits = random_bits_of(at::full({}, stream, keys.options()), keys);
  for (size_t dim = 1; dim < shape.size(); ++dim) {
    bits = random_bits_of(bits.unsqueeze(-1), at::arange(offsets[dim], offsets[dim] + shape[dim], keys.options()));
  }
  if (shape.size() == 1) bits = random_bits_of(bits, at::zeros_like(bits));
  // With the top bit flipped, signed integers compare as unsigned ones.
  return (bits ^ INT64_MIN) >= (static_cast<int64_t>(threshold) ^ INT64_MIN);
}

// The key of an element is drawn from that of its row, and so on up to the sample's, so no size enters into it.
at::Tensor kept_elements(const at::Tensor& keys, at::IntArrayRef shape, at::IntArrayRef offsets, int64_t stream,
                         double probability) {
  const auto threshold = static_cast<uint64_t>(std::ldexp(probability, 64));
  const at::Tensor samples = keys.to(at::kLong).contiguous();
  if (!samples.is_cpu()) return kept_on_device(samples, shape, offsets, stream, threshold);
  const at::Tensor kept = at::empty(shape, at::kBool);
  if (kept.numel() == 0) return kept;
  const auto* const sample_key = samples.const_data_ptr<int64_t>();
  auto* const elements = kept.mutable_data_ptr<bool>();
  const auto last = std::ssize(shape) - 1;
  const int64_t width = last == 0 ? 1 : shape[last];
  ops::detail::parallel_each(kept.numel() / width, width, [&](int64_t row) {
    uint64_t key = detail::random_bits(stream, sample_key[row * width / kept.stride(0)]);
    for (int64_t dim = 1; dim < last; ++dim) {
      key = detail::random_bits(key, offsets[dim] + (row * width / kept.stride(dim) % shape[dim]));
    }
    const int64_t first = last == 0 ? 0 : offsets[last];
    for (int64_t i = 0; i < width; ++i) elements[(row * width) + i] = detail::random_bits(key, first + i) >= threshold;
  });
  return kept;
}

// An operator, so that a trace has it.
TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("kept_elements(Tensor keys, int[] shape, int[] offsets, int stream, float probability) -> Tensor",
              kept_elements);
}

}  // namespace

at::Tensor sample_keys(uint64_t seed, int64_t first, int64_t count) {
  std::vector<int64_t> keys;
  for (int64_t sample = first; sample < first + count; ++sample) {
    keys.push_back(static_cast<int64_t>(detail::random_bits(detail::random_key(seed, "samples"), sample)));
  }
  return at::tensor(keys, at::kLong);
}

DropoutImpl::DropoutImpl(double probability, std::string_view stream)
    : Module("braid::Dropout"),
      probability_(probability),
      stream_(static_cast<int64_t>(detail::random_key(0, stream))) {
  if (!(probability >= 0 && probability < 1)) {
    throw UsageError("the probability of dropout must be at least 0 and below 1, but is {}", probability);
  }
}

at::Tensor DropoutImpl::forward(const at::Tensor& input, const at::Tensor& keys) const {
  if (!active()) return input;
  const at::Tensor kept = mask(input.sizes(), keys.defined() ? keys.to(input.device()) : keys);
  return at::native_dropout_backward(input, kept, 1 / (1 - probability_));
}

std::vector<int64_t> DropoutImpl::locate(at::IntArrayRef shape, const at::Tensor& keys) const {
  if (shape.empty() || !keys.defined() || keys.sizes() != shape.slice(0, 1) || keys.is_floating_point()) {
    throw UsageError("dropout needs an integer key for each sample of its input, which has shape {}; pass sample_keys",
                     shape.vec());
  }
  return locator_ ? locator_(shape) : std::vector<int64_t>(shape.size());
}

at::Tensor DropoutImpl::draw(at::IntArrayRef shape, const at::Tensor& keys, at::IntArrayRef offsets) const {
  return ops::detail::dispatch<kept_elements>("braid::kept_elements", keys, shape, offsets, stream_, probability_);
}

at::Tensor DropoutImpl::mask(at::IntArrayRef shape, const at::Tensor& keys, at::IntArrayRef start) const {
  if (start.size() != shape.size())
    throw UsageError("a mask of shape {} needs as many indices for its start, but got {}", shape.vec(), start.vec());
  std::vector<int64_t> offsets = locate(shape, keys);
  for (size_t dim = 0; dim < offsets.size(); ++dim) offsets[dim] += start[dim];
  return draw(shape, keys, offsets);
}

at::Tensor DropoutImpl::mask(at::IntArrayRef shape, const at::Tensor& keys) const {
  std::vector<int64_t> offsets = locate(shape, keys);
  const detail::SequenceSplit* const split = detail::forward_modes().sequence_split.get();
  // A matrix has features in its columns, and no sequence.
  if (split == nullptr || split->dim == 0 || shape.size() < 3 || split->dim >= std::ssize(shape))
    return draw(shape, keys, offsets);
  // Sequence parallelism may have cut this rank's shard again.
  const detail::Span tokens{offsets[split->dim], shape[split->dim]};
  const bool is_part = locator_ && detail::forward_modes().tensor_parallel && tokens.end() <= split->own_length();
  if (!is_part && tokens.count != split->own_length()) return draw(shape, keys, offsets);

  std::vector<int64_t> part_shape = shape.vec();
  std::vector<at::Tensor> parts;
  for (const detail::Span& part : split->in_whole(tokens)) {
    offsets[split->dim] = part.first;
    part_shape[split->dim] = part.count;
    parts.push_back(draw(part_shape, keys, offsets));
  }
  return at::cat(parts, split->dim);
}

}  // namespace braid
