#include "lora/interception.h"

#include <braid/error.h>
#include <braid/ops/experts.h>
#include <braid/ops/ops.h>

#include "autograd/forward_context.h"
#include "lora/adapted_linear.h"
#include "torch_internals/dispatch_modes.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/library.h>

#include <algorithm>

namespace braid::detail {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

/// Which elements of `input` the adapter's dropout keeps.
at::Tensor dropout_mask(const DropoutImpl& dropout, const at::Tensor& input) {
  const at::Tensor& keys = forward_modes().sample_keys;
  if (!keys.defined())
    return at::empty(input.sizes(), input.options().dtype(at::kBool)).bernoulli_(1 - dropout.probability());
  // A module may have flattened the samples' rows into one dimension.
  const int64_t samples = keys.numel();
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
  if (samples > 0 && rows % samples != 0) {
    throw UsageError("LoRA's dropout has the keys of {} samples, which do not divide an input of shape {}", samples,
                     input.sizes().vec());
  }
  const int64_t each = rows / std::max<int64_t>(samples, 1);
  return dropout.mask({samples, each, input.size(-1)}, keys.to(input.device())).view(input.sizes());
}

at::Tensor adapted_product(const at::Tensor& input, at::TensorList weights, const OptionalTensor& bias,
                           const OptionalTensor& residual = {}) {
  ops::detail::LowRankTerms terms;
  for (const at::Tensor& weight : weights) {
    const Adapter* const adapter = adapter_of(weight);
    const auto is_its_down = [&](const at::Tensor& down) { return down.is_same(adapter->down); };
    terms.down_of.push_back(adapter == nullptr ? -1
                                               : std::ranges::find_if(terms.downs, is_its_down) - terms.downs.begin());
    if (adapter == nullptr) continue;
    terms.ups.push_back(adapter->up);
    if (terms.down_of.back() < std::ssize(terms.downs)) continue;

    const bool drops = adapter->dropout && adapter->dropout->active();
    const double scale = adapter->scale / (drops ? 1 - adapter->dropout->probability() : 1);
    if (!terms.downs.empty() && scale != terms.scale)
      throw UsageError("adapters that run as one product need the same alpha / rank, dropout and training mode");
    terms.scale = scale;
    terms.downs.push_back(adapter->down);
    if (drops) terms.masks.push_back(dropout_mask(*adapter->dropout, input));
  }
  return ops::detail::adapted_linear(input, weights, bias.value_or(at::Tensor()), residual.value_or(at::Tensor()),
                                     terms);
}

/// The term that an adapter adds to the grouped product with its weight.
at::Tensor grouped_update(const Adapter& adapter, const at::Tensor& rows, const at::Tensor& counts) {
  at::Tensor kept = rows;
  double scale = adapter.scale;
  if (adapter.dropout && adapter.dropout->active()) {
    const at::Tensor& keys = forward_modes().sample_keys;
    if (keys.defined() && keys.numel() != rows.size(0)) {
      throw UsageError(
          "LoRA's dropout needs a key for each of the experts' {} rows, but has {}; pass the result of "
          "Experts::row_keys to Experts::forward",
          rows.size(0), keys.numel());
    }
    // A row's key already says where its token is in the sequence.
    const at::Tensor mask =
        keys.defined() ? adapter.dropout->mask({rows.size(0), 1, rows.size(1)}, keys.to(rows.device()), {0, 0, 0})
                       : dropout_mask(*adapter.dropout, rows);
    kept = at::native_dropout_backward(rows, mask.view(rows.sizes()), 1);
    scale /= 1 - adapter.dropout->probability();
  }
  return ops::grouped_linear(ops::grouped_linear(kept, adapter.down, counts) * scale, adapter.up, counts);
}

/// What the transpose of an adapted weight remembers.
struct Transposed : GradientListener {
  explicit Transposed(at::Tensor weight) : weight(std::move(weight)) {}
  void operator()(const at::Tensor& /*tensor*/) override {}

  at::Tensor weight;
};

/// The adapted weight of which `matrix` is the transpose, or null.
const at::Tensor* weight_behind(const at::Tensor& matrix) {
  if (!matrix.key_set().has(kMarkedTensorKey)) return nullptr;
  const auto* const transposed = dynamic_cast<const Transposed*>(gradient_listener(matrix).get());
  return transposed != nullptr && adapter_of(transposed->weight) != nullptr ? &transposed->weight : nullptr;
}

// Each kernel calls its own operator again, without the key, for a product that has no adapter.

at::Tensor transpose(const at::Tensor& matrix) {
  const WithoutDispatchKey below(kMarkedTensorKey);
  at::Tensor transposed = matrix.t();
  if (adapter_of(matrix) == nullptr) return transposed;
  add_dispatch_key(transposed, kMarkedTensorKey);
  gradient_listener(transposed) = std::make_unique<Transposed>(matrix);
  return transposed;
}

at::Tensor matmul(const at::Tensor& input, const at::Tensor& matrix) {
  const WithoutDispatchKey below(kMarkedTensorKey);
  const at::Tensor* const weight = weight_behind(matrix);
  return weight != nullptr ? adapted_product(input, *weight, {}) : at::matmul(input, matrix);
}

at::Tensor addmm(const at::Tensor& bias, const at::Tensor& input, const at::Tensor& matrix, const at::Scalar& beta,
                 const at::Scalar& alpha) {
  const WithoutDispatchKey below(kMarkedTensorKey);
  const at::Tensor* const weight = weight_behind(matrix);
  if (weight == nullptr) return at::addmm(bias, input, matrix, beta, alpha);
  if (beta.equal(1) && alpha.equal(1) && bias.sizes() == weight->sizes().slice(0, 1))
    return adapted_product(input, *weight, bias);
  return (adapted_product(input, *weight, {}) * alpha).add(bias, beta);
}

at::Tensor aten_linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias) {
  const WithoutDispatchKey below(kMarkedTensorKey);
  return adapter_of(weight) != nullptr ? adapted_product(input, weight, bias) : at::linear(input, weight, bias);
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& residual) {
  const WithoutDispatchKey below(kMarkedTensorKey);
  if (adapter_of(weight) != nullptr) return adapted_product(input, weight, bias, residual);
  return ops::linear(input, weight, bias.value_or(at::Tensor()), residual.value_or(at::Tensor()));
}

at::Tensor packed_linear(const at::Tensor& input, at::TensorList weights, const OptionalTensor& bias) {
  const WithoutDispatchKey below(kMarkedTensorKey);
  if (std::ranges::any_of(weights, adapter_of)) return adapted_product(input, weights, bias);
  return ops::packed_linear(input, weights, bias.value_or(at::Tensor()));
}

at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts) {
  const WithoutDispatchKey below(kMarkedTensorKey);
  at::Tensor output = ops::grouped_linear(input, weights, counts);
  if (std::ranges::none_of(weights, adapter_of)) return output;
  std::vector<at::Tensor> updates;
  for (const at::Tensor& weight : weights) {
    const Adapter* const adapter = adapter_of(weight);
    updates.push_back(adapter != nullptr ? grouped_update(*adapter, input, counts)
                                         : output.new_zeros({input.size(0), weight.size(1)}));
  }
  return output + (updates.size() == 1 ? updates[0] : at::cat(updates, 1));
}

/// A program without adapters registers nothing.
struct AdapterKernels {
  AdapterKernels() {
    of_aten.impl("t", transpose).impl("matmul", matmul).impl("addmm", addmm).impl("linear", aten_linear);
    of_braid.impl("linear", linear).impl("packed_linear", packed_linear).impl("grouped_linear", grouped_linear);
  }

  torch::Library of_aten{torch::Library::IMPL, "aten", kMarkedTensorKey, __FILE__, __LINE__};
  torch::Library of_braid{torch::Library::IMPL, "braid", kMarkedTensorKey, __FILE__, __LINE__};
};

}  // namespace

void attach_adapter(const Parameter& weight, Adapter adapter) {
  static const AdapterKernels kKernels;
  state_of(weight).adapter = std::move(adapter);
  add_dispatch_key(weight.tensor(), kMarkedTensorKey);
}

}  // namespace braid::detail
