#include "models/router_tokens.h"

#include <braid/error.h>

#include "autograd/forward_context.h"
#include "nn/random_bits.h"
#include "ops/sequence_split.h"

#include <fmt/ranges.h>

namespace braid::detail {

RouterInputs inputs_of_own_tokens(const std::string& name, const at::Tensor& input, int64_t dim, RouterInputs inputs) {
  if (input.dim() != 3 || input.size(2) != dim) {
    throw UsageError("router '{}' takes a batch of sequences, [batch, seq, {}], but got {}", name, dim,
                     input.sizes().vec());
  }
  const SequenceSplit* const split = forward_modes().sequence_split.get();
  if (split != nullptr && input.size(1) != split->own_length()) {
    throw UsageError("router '{}' must get this rank's {} of the {} tokens of each sequence, but got the shape {}",
                     name, split->own_length(), split->length, input.sizes().vec());
  }
  const at::IntArrayRef shape = input.sizes().slice(0, 2);
  for (const auto& [what, tensor] : {std::pair("token mask", &inputs.token_mask), {"targets", &inputs.targets}}) {
    if (!tensor->defined()) continue;
    if (split != nullptr && tensor->dim() == 2 && tensor->size(1) == split->length) *tensor = split->own(*tensor, 1);
    if (tensor->sizes() != shape || tensor->is_floating_point()) {
      throw UsageError("the {} of router '{}' must be integers or bool of shape {}, but got {} {}", what, name,
                       shape.vec(), c10::toString(tensor->scalar_type()), tensor->sizes().vec());
    }
    *tensor = tensor->to(input.device());
  }
  return inputs;
}

at::Tensor sum_over_sequence(const at::Tensor& counts) {
  const SequenceSplit* const split = forward_modes().sequence_split.get();
  return split == nullptr ? counts : redistribute(counts, kPartial, kReplicated, split->group);
}

at::Tensor with_jitter(const at::Tensor& input, double jitter, const at::Tensor& keys, const std::string& stream) {
  if (!keys.defined() || keys.sizes() != input.sizes().slice(0, 1) || keys.is_floating_point()) {
    throw UsageError("the jitter of router '{}' needs an integer key for each of its {} sequences; pass sample_keys",
                     stream, input.size(0));
  }
  const auto integers = at::dtype(at::kLong).device(input.device());
  const SequenceSplit* const split = forward_modes().sequence_split.get();
  const at::Tensor positions =
      split == nullptr ? at::arange(input.size(1), integers) : split->own(at::arange(split->length, integers), 0);
  at::Tensor bits =
      random_bits_of(at::full({}, static_cast<int64_t>(random_key(0, stream)), integers), keys.to(integers));
  for (const at::Tensor& index : {positions, at::arange(input.size(2), integers)})
    bits = random_bits_of(bits.unsqueeze(-1), index);
  // The top 24 bits, with their sign, are from -2^23 to 2^23.
  const at::Tensor noise = bits.bitwise_right_shift(40).to(at::kFloat) * (jitter * 0x1p-23);
  return (input * (noise + 1)).to(input.scalar_type());
}

}  // namespace braid::detail
