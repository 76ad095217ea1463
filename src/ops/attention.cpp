// `attention` and `packed_attention`.

#include "ops/attention.h"

#include <braid/error.h>
#include <braid/ops/ops.h>

#include "autograd/tape.h"
#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/library.h>

#include <cmath>

namespace braid::ops {
namespace detail {
namespace {

void check_head_counts(int64_t heads, int64_t kv_heads) {
  if (heads < 0 || kv_heads < 0 || (kv_heads == 0 ? heads != 0 : heads == 0 || heads % kv_heads != 0)) {
    throw UsageError("attention's {} heads must be a multiple of its {} key and value heads", heads, kv_heads);
  }
}

void check_option_tensor(std::string_view what, const at::Tensor& tensor, at::IntArrayRef shape, bool boolean,
                         at::Device device) {
  if (!tensor.defined()) return;
  expect_shape(what, tensor, shape);
  const auto dtype = tensor.scalar_type();
  if (tensor.device() != device || !(boolean ? dtype == at::kBool : at::isIntegralType(dtype, /*includeBool=*/false))) {
    throw UsageError("{} must hold {} on {}, but holds {} on {}", what, boolean ? "Bool" : "integers", device.str(),
                     c10::toString(dtype), tensor.device().str());
  }
}

void check_options(const at::Tensor& query, const at::Tensor& key, const AttentionOptions& options) {
  const int64_t queries = query.size(1);
  const int64_t keys = key.size(1);
  if (options.query_offset < 0 || options.query_offset > keys - queries) {
    throw UsageError(
        "attention's {} queries must lie among its {} keys, but query_offset is {}; pass the keys of all "
        "positions up to the last query's",
        queries, keys, options.query_offset);
  }
  if (options.window < 0)
    throw UsageError("attention's window must be positive, or 0 for none, but is {}", options.window);
  if (options.scale && !(*options.scale > 0 && std::isfinite(*options.scale)))
    throw UsageError("attention's scale must be positive and finite, but is {}", *options.scale);
  if (!(options.soft_cap >= 0 && std::isfinite(options.soft_cap)))
    throw UsageError("attention's soft_cap must be positive and finite, or 0 for none, but is {}", options.soft_cap);
  if (!(options.dropout >= 0 && options.dropout < 1))
    throw UsageError("attention's dropout must be at least 0 and below 1, but is {}", options.dropout);
  if (options.dropout > 0 && !options.dropout_mask.defined())
    throw UsageError("attention's dropout is {}, but it has no dropout_mask; pass the mask of kept weights",
                     options.dropout);
  check_rope_table(options.rope_table, key);
  check_option_tensor("attention's segments", options.segments, {key.size(0), keys}, /*boolean=*/false,
                      options.segments.defined() && options.segments.is_cpu() ? at::kCPU : key.device());
  check_option_tensor("attention's dropout_mask", options.dropout_mask, {key.size(0), query.size(2), queries, keys},
                      /*boolean=*/true, key.device());
}

/// Finds the query, the key and the value in an operator's inputs, or their gradients in the inputs' gradients.
using Unpack = std::function<Qkv(at::TensorList)>;

/// The operator on checked inputs. The result has `shape`.
at::Tensor attend(at::TensorList inputs, const Unpack& unpack, const AttentionOptions& options, at::IntArrayRef shape) {
  const braid::detail::NoAutocastGuard no_autocast;
  const Qkv qkv = unpack(inputs);
  // A tensor-parallel rank may be left without heads. Backward must still reach the collectives behind each input.
  if (qkv[0].size(2) == 0) return (qkv[2].narrow(1, 0, shape[1]) + qkv[0].sum() + qkv[1].sum()).reshape(shape);
  const Kernels* kernels = kernels_for(inputs);
  if (kernels == nullptr) return plain::attention(qkv, options).reshape(shape);
  if (kernels->prefers_plain_attention(qkv, options)) {
    AttentionOptions unrotated = options;
    const at::Tensor table = std::exchange(unrotated.rope_table, {});
    const Qkv rotated = table.defined() ? Qkv{ops::rope(qkv[0], table), ops::rope(qkv[1], table), qkv[2]} : qkv;
    return plain::attention(rotated, unrotated).reshape(shape);
  }

  Recording recording("AttentionBackward", inputs);
  std::vector<at::Tensor> saved = taped("attention", [&] {
    auto [output, results] = kernels->attention(qkv, options);
    results.insert(results.begin(), output.view(shape).variable_data());
    return results;
  });
  const size_t first_option = saved.size();
  AttentionOptions numbers = options;
  for (at::Tensor* tensor : {&numbers.rope_table, &numbers.segments, &numbers.dropout_mask})
    saved.push_back(std::exchange(*tensor, {}));
  const size_t first_input = saved.size();
  saved.insert(saved.end(), inputs.begin(), inputs.end());

  const auto by_head = with_width(qkv[0], qkv[2].size(3));
  return recording.finish(saved[0], saved, [=](Backward& node, const at::Tensor& grad) {
    AttentionOptions restored = numbers;
    restored.rope_table = node.saved(first_option);
    restored.segments = node.saved(first_option + 1);
    restored.dropout_mask = node.saved(first_option + 2);
    Forward forward{node.saved(0).reshape(by_head)};
    for (size_t i = 1; i < first_option; ++i) forward.state.push_back(node.saved(i));
    std::vector<at::Tensor> arguments;
    Gradients grads;
    for (size_t i = 0; i < node.num_outputs(); ++i) {
      const at::Tensor& argument = arguments.emplace_back(node.saved(first_input + i));
      grads.push_back(node.needs(i) ? argument.new_empty(argument.sizes()) : at::Tensor());
    }
    kernels->attention_backward(grad.reshape(by_head), unpack(arguments), restored, forward, unpack(grads));
    return grads;
  });
}

AttentionOptions as_options(const OptionalTensor& rope_table, int64_t query_offset, const OptionalTensor& segments,
                            int64_t window, std::optional<double> scale, double soft_cap,
                            const OptionalTensor& dropout_mask, double dropout) {
  const at::Tensor none;
  return {rope_table.value_or(none),   query_offset, segments.value_or(none), window, scale, soft_cap,
          dropout_mask.value_or(none), dropout};
}

at::Tensor attention_op(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const OptionalTensor& rope_table, int64_t query_offset, const OptionalTensor& segments,
                        int64_t window, std::optional<double> scale, double soft_cap,
                        const OptionalTensor& dropout_mask, double dropout) {
  const auto options = as_options(rope_table, query_offset, segments, window, scale, soft_cap, dropout_mask, dropout);
  check_attention_shapes(query, key, value);
  check_options(query, key, options);
  const auto unpack = [](at::TensorList three) { return Qkv{three[0], three[1], three[2]}; };
  return attend({autocast(query), autocast(key), autocast(value)}, unpack, options, with_width(query, value.size(3)));
}

at::Tensor packed_attention_op(const at::Tensor& qkv, int64_t heads, int64_t kv_heads, const OptionalTensor& rope_table,
                               int64_t query_offset, const OptionalTensor& segments, int64_t window,
                               std::optional<double> scale, double soft_cap, const OptionalTensor& dropout_mask,
                               double dropout) {
  const auto options = as_options(rope_table, query_offset, segments, window, scale, soft_cap, dropout_mask, dropout);
  check_head_counts(heads, kv_heads);
  const int64_t all_heads = heads + 2 * kv_heads;
  // Without heads, the width of a head cannot be known.
  if (qkv.dim() == 3 && all_heads == 0 && qkv.size(2) == 0) return qkv.clone();
  if (qkv.dim() != 3 || all_heads == 0 || qkv.size(2) % all_heads != 0) {
    throw UsageError("attention's qkv must have shape [batch, seq, ({} + 2 * {}) * head_dim], but has {}", heads,
                     kv_heads, qkv.sizes().vec());
  }
  const int64_t head_dim = qkv.size(2) / all_heads;
  const auto unpack = [=](at::TensorList packed) {
    const auto parts = packed[0].unflatten(2, {all_heads, head_dim}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
    return Qkv{parts[0], parts[1], parts[2]};
  };
  const Qkv parts = unpack(qkv.detach());
  check_options(parts[0], parts[1], options);
  return attend(autocast(qkv), unpack, options, with_width(qkv, heads * head_dim));
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  const std::string options =
      "Tensor? rope_table, int query_offset, Tensor? segments, int window, float? scale, float soft_cap, "
      "Tensor? dropout_mask, float dropout) -> Tensor";
  library.def(("attention(Tensor query, Tensor key, Tensor value, " + options).c_str(), attention_op);
  library.def(("packed_attention(Tensor qkv, int heads, int kv_heads, " + options).c_str(), packed_attention_op);
}

template <auto Function, typename... Args>
at::Tensor dispatch_attention(const char* name, const AttentionOptions& options, const Args&... args) {
  return dispatch<Function>(name, args..., if_defined(options.rope_table), options.query_offset,
                            if_defined(options.segments), options.window, options.scale, options.soft_cap,
                            if_defined(options.dropout_mask), options.dropout);
}

}  // namespace

void check_attention_shapes(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  expect_layout("attention's query", query, query.dim() == 4, "[batch, seq, heads, head_dim]");
  expect_layout("attention's key", key, key.dim() == 4, "[batch, key_seq, kv_heads, head_dim]");
  expect_layout("attention's value", value, value.dim() == 4, "[batch, key_seq, kv_heads, value_dim]");
  expect_shape("attention's key", key, {query.size(0), key.size(1), key.size(2), query.size(3)});
  expect_shape("attention's value", value, with_width(key, value.size(3)));
  check_head_counts(query.size(2), key.size(2));
}

}  // namespace detail

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& options) {
  return detail::dispatch_attention<detail::attention_op>("braid::attention", options, query, key, value);
}

at::Tensor packed_attention(const at::Tensor& qkv, int64_t heads, int64_t kv_heads, const AttentionOptions& options) {
  return detail::dispatch_attention<detail::packed_attention_op>("braid::packed_attention", options, qkv, heads,
                                                                 kv_heads);
}

}  // namespace braid::ops
