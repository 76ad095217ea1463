#include "pipeline/tracer/signature.h"

#include <braid/error.h>

#include "torch_internals/tensor.h"

#include <c10/util/strides.h>

namespace braid::detail::tracer {
namespace {

constexpr int64_t kSignatureMark = 0x6563617274;  // "trace"

Form contiguous_form(at::IntArrayRef sizes, at::ScalarType dtype, at::Device device) {
  const auto strides = c10::contiguous_strides(sizes);
  return {sizes.vec(), {strides.begin(), strides.end()}, dtype, device};
}

}  // namespace

Signature Signature::of(const Tensors& inputs, std::optional<at::ScalarType> compute_dtype) {
  Signature signature{.compute_dtype = compute_dtype};
  for (const at::Tensor& input : inputs) {
    if (!input.defined()) throw UsageError("input {} of a traced model is undefined", signature.inputs.size());
    const auto dtype = input.is_floating_point() ? compute_dtype.value_or(input.scalar_type()) : input.scalar_type();
    signature.inputs.push_back(contiguous_form(input.sizes(), dtype, input.device()));
  }
  return signature;
}

std::vector<int64_t> Signature::encode() const {
  std::vector<int64_t> words = {kSignatureMark, fingerprint, generation,
                                static_cast<int64_t>(compute_dtype.value_or(at::ScalarType::Undefined))};
  for (const Form& input : inputs) {
    words.insert(words.end(), {static_cast<int64_t>(input.dtype), static_cast<int64_t>(input.device.type()),
                               std::ssize(input.sizes)});
    words.insert(words.end(), input.sizes.begin(), input.sizes.end());
  }
  return words;
}

Signature Signature::decode(const at::Tensor& tensor) {
  const bool plausible = tensor.defined() && tensor.scalar_type() == at::kLong && tensor.dim() == 1 &&
                         tensor.is_cpu() && tensor.is_contiguous() && tensor.numel() >= 4;
  const int64_t* word = plausible ? tensor.const_data_ptr<int64_t>() : nullptr;
  if (word == nullptr || *word != kSignatureMark) {
    throw UsageError("a traced layer takes all that the traced layer before it returned; run them in their order");
  }
  const int64_t* const end = word++ + tensor.numel();
  Signature signature{.fingerprint = *word++, .generation = *word++};
  if (const auto dtype = static_cast<at::ScalarType>(*word++); dtype != at::ScalarType::Undefined) {
    signature.compute_dtype = dtype;
  }
  while (word < end) {
    const at::IntArrayRef sizes(word + 3, word[2]);
    // This rank's own, which is not the sender's.
    const at::Device device = current_device(static_cast<at::DeviceType>(word[1]));
    signature.inputs.push_back(contiguous_form(sizes, static_cast<at::ScalarType>(word[0]), device));
    word = sizes.end();
  }
  return signature;
}

}  // namespace braid::detail::tracer
