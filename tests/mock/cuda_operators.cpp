// The operators that LibTorch has for CUDA alone, computed on the CPU. Each refuses what CUDA's kernel is known to
// refuse. Attention's backward uses the output and the logsumexp that it is given, as the real kernels do.

#include "tests/mock/device.h"

#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>
#include <torch/library.h>

namespace braid::mock {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using Three = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

at::Tensor& wide_mm(const at::Tensor& left, const at::Tensor& right, at::ScalarType dtype, at::Tensor& out) {
  TORCH_CHECK(left.dtype() == right.dtype() && dtype == at::kFloat && out.dtype() == dtype, "mm got wrong dtypes");
  return at::mm_out(out, left.to(dtype), right.to(dtype));
}

at::Tensor& wide_addmm(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right, at::ScalarType dtype,
                       const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
  TORCH_CHECK(addend.dtype() == dtype, "addmm got an addend of another dtype");
  return wide_mm(left, right, dtype, out).mul_(alpha).add_(addend, beta);
}

/// Returns whether the matrices of `factor` are row-major.
bool check_grouped_factor(const at::Tensor& factor) {
  const bool is_row_major = !(factor.stride(-2) == 1 && factor.stride(-1) >= factor.size(-2));
  const at::Tensor lines = is_row_major ? factor : factor.mT();
  TORCH_CHECK(factor.dtype() == at::kBFloat16, "the grouped product of other dtypes makes the host wait");
  TORCH_CHECK(lines.stride(-1) == 1 && lines.stride(-2) >= lines.size(-1) && lines.stride(-2) % 8 == 0 &&
                  lines.stride(0) % 8 == 0 && reinterpret_cast<uintptr_t>(factor.const_data_ptr()) % 16 == 0,
              "the grouped product needs addresses and strides that are multiples of 16 bytes");
  return is_row_major;
}

/// What the real kernel may leave unwritten is NaN: the rows behind the last group, and the sum over an empty group.
at::Tensor grouped_mm(const at::Tensor& left, const at::Tensor& right, const OptionalTensor& ends,
                      const OptionalTensor& /*bias*/, std::optional<at::ScalarType> /*dtype*/) {
  const bool sums_over_groups = right.dim() == 2;
  const bool is_left_row_major = check_grouped_factor(left);
  const bool is_right_row_major = check_grouped_factor(right);
  TORCH_CHECK(sums_over_groups ? !is_left_row_major && is_right_row_major : is_left_row_major,
              "groups along a contiguous dimension must be aligned");
  TORCH_CHECK(ends.value().dtype() == at::kInt && ends->numel() < 1024 && left.size(1) == right.size(-2),
              "the grouped product got wrong sizes");
  const at::Tensor matrix = left.new_full({left.size(0), right.size(-1)}, NAN);
  at::Tensor output = sums_over_groups ? matrix.repeat({ends->numel(), 1, 1}) : matrix;
  const at::Tensor wide_left = left.to(at::kFloat);
  const at::Tensor wide_right = right.to(at::kFloat);
  for (int64_t group = 0, first = 0; group < ends->numel(); first = (*ends)[group++].item<int>()) {
    const int64_t end = (*ends)[group].item<int>();
    if (end == first) continue;
    sums_over_groups ? output[group].copy_(wide_left.slice(1, first, end).mm(wide_right.slice(0, first, end)))
                     : output.slice(0, first, end).copy_(wide_left.slice(0, first, end).mm(wide_right[group]));
  }
  return output;
}

std::tuple<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor& grad, const at::Tensor& input,
                                                     at::IntArrayRef /*shape*/, const at::Tensor& rstd,
                                                     const OptionalTensor& weight, std::array<bool, 2> /*wanted*/) {
  const at::Tensor normalised = input * rstd;
  const at::Tensor scaled = grad.to(at::kFloat) * weight.value();
  return {((scaled - normalised * (scaled * normalised).mean(-1, /*keepdim=*/true)) * rstd).to(input.dtype()),
          (grad * normalised).reshape({-1, input.size(-1)}).sum(0).to(weight->dtype())};
}

/// CUDA's kernel sums the rows in float32, and the CPU's in the tensors' own dtype.
Three layer_norm_backward(const at::Tensor& grad, const at::Tensor& input, c10::SymIntArrayRef shape,
                          const at::Tensor& mean, const at::Tensor& rstd, const OptionalTensor& weight,
                          const OptionalTensor& bias, std::array<bool, 3> wanted) {
  const auto wide = [](const OptionalTensor& tensor) {
    return tensor && tensor->defined() ? tensor->to(at::kFloat) : at::Tensor();
  };
  const auto narrow = [&](const at::Tensor& tensor) { return tensor.defined() ? tensor.to(input.dtype()) : tensor; };
  const auto [of_input, of_weight, of_bias] = at::native_layer_norm_backward_symint(
      wide(grad), wide(input), shape, wide(mean), wide(rstd), wide(weight), wide(bias), wanted);
  return {narrow(of_input), narrow(of_weight), narrow(of_bias)};
}

bool suits_fused_attention(const at::Tensor& heads, int64_t widest) {
  return at::isReducedFloatingType(heads.scalar_type()) && heads.size(-1) % 8 == 0 && heads.size(-1) <= widest &&
         heads.stride(-1) == 1;
}

/// Attention on [batch, heads, seq, head_dim], in float32. Query i stands at key i + keys - queries, and sees `left`
/// keys before that one and `right` after it. A negative number is no limit. With starts, that holds within each
/// sequence.
class Attention {
 public:
  Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, std::optional<double> scale,
            int64_t left, int64_t right, const at::Tensor& query_starts = {}, const at::Tensor& key_starts = {})
      : dtype_(query.scalar_type()),
        group_(query.size(1) / key.size(1)),
        scale_(scale.value_or(1 / std::sqrt(query.size(3)))),
        query_(query.to(at::kFloat)),
        key_(key.to(at::kFloat).repeat_interleave(group_, 1)),
        value_(value.to(at::kFloat).repeat_interleave(group_, 1)) {
    for (const at::Tensor& heads : {query, key, value}) {
      TORCH_CHECK(suits_fused_attention(heads, 256) && heads.size(3) == query.size(3), "no fused attention takes this");
      TORCH_CHECK(heads.size(2) == 1 || heads.stride(2) % 8 == 0, "attention would read a misaligned address");
    }
    const at::Tensor keys = at::arange(key.size(2));
    const at::Tensor queries = at::arange(query.size(2));
    at::Tensor own_keys = queries + (key.size(2) - query.size(2));
    at::Tensor elsewhere = at::zeros({}, at::kBool);
    if (query_starts.defined()) {
      TORCH_CHECK(query_starts.dtype() == at::kInt && key_starts.dtype() == at::kInt, "cum_seq must be int32");
      const at::Tensor sequence = (queries.unsqueeze(1) >= query_starts).sum(1);
      own_keys = queries + (key_starts - query_starts).index_select(0, sequence.clamp_max(key_starts.size(0) - 1));
      elsewhere = (keys.unsqueeze(1) >= key_starts).sum(1) != sequence.unsqueeze(1);
    }
    const at::Tensor ahead = keys - own_keys.unsqueeze(1);
    const at::Tensor hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0)) | elsewhere;
    scores_ = (query_.matmul(key_.mT()) * scale_).masked_fill(hidden, -INFINITY);
  }

  at::Tensor output() const { return scores_.softmax(-1).matmul(value_).to(dtype_); }
  at::Tensor logsumexp() const { return scores_.logsumexp(-1); }

  Three backward(const at::Tensor& narrow_grad, const at::Tensor& output, const at::Tensor& logsumexp) const {
    const at::Tensor grad = narrow_grad.to(at::kFloat);
    const at::Tensor weights = (scores_ - logsumexp.unsqueeze(-1)).exp();
    const at::Tensor of_scores = weights * (grad.matmul(value_.mT()) - (grad * output).sum(-1, true)) * scale_;
    const auto shared = [&](const at::Tensor& by_head) { return by_head.unflatten(1, {-1, group_}).sum(2).to(dtype_); };
    return {of_scores.matmul(key_).to(dtype_), shared(of_scores.mT().matmul(query_)),
            shared(weights.mT().matmul(grad))};
  }

 private:
  at::ScalarType dtype_;
  int64_t group_;
  double scale_;
  at::Tensor query_, key_, value_, scores_;
};

/// FlashAttention takes [batch, seq, heads, head_dim], or with `cum_seq` [tokens, heads, head_dim].
at::Tensor from_flash(const at::Tensor& heads) {
  return (heads.dim() == 3 ? heads.unsqueeze(0) : heads).transpose(1, 2);
}
at::Tensor to_flash(const at::Tensor& heads, const at::Tensor& like) {
  return heads.transpose(1, 2).contiguous().view(like.sizes());
}

// LibTorch's releases add arguments to the forward, so both functions find theirs by name.
void flash_attention(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::Stack arguments = std::exchange(*stack, {});
  const auto get = [&](const char* name) { return arguments.at(op.schema().argumentIndexWithName(name).value()); };
  const auto tensor = [&](const char* name) { return get(name).isNone() ? at::Tensor() : get(name).toTensor(); };
  const auto side = [&](const char* name) { return get(name).isNone() ? -1 : get(name).toInt(); };
  const at::Tensor query = tensor("query");
  const at::Tensor starts = tensor("cum_seq_q");
  TORCH_CHECK(query.dim() == (starts.defined() ? 3 : 4), "FlashAttention got a query of the wrong rank");
  TORCH_CHECK(!starts.defined() || starts.diff().max().item<int>() <= get("max_q").toInt(), "max_q is too small");
  const Attention attention(from_flash(query), from_flash(tensor("key")), from_flash(tensor("value")),
                            get("scale").toOptional<double>(), side("window_size_left"),
                            get("is_causal").toBool() ? 0 : side("window_size_right"), starts, tensor("cum_seq_k"));
  if (op.schema().name().ends_with("forward")) {
    return torch::jit::push(*stack, to_flash(attention.output(), query), attention.logsumexp(),
                            at::zeros({2}, at::kLong), at::zeros({}, at::kLong), at::empty({0}));
  }
  const auto [of_query, of_key, of_value] =
      attention.backward(from_flash(tensor("grad_out")), from_flash(tensor("out")), tensor("logsumexp"));
  torch::jit::push(*stack, to_flash(of_query, query), to_flash(of_key, tensor("key")),
                   to_flash(of_value, tensor("value")));
}

auto cudnn_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& /*bias*/, bool with_logsumexp, double /*dropout*/, bool causal,
                     bool /*debug*/, std::optional<double> scale) {
  TORCH_CHECK(!causal || query.size(2) == key.size(2), "cuDNN's causal mask starts at the first key");
  const Attention attention(query, key, value, scale, -1, causal ? 0 : -1);
  return std::tuple(at::empty_like(query).copy_(attention.output()),
                    with_logsumexp ? attention.logsumexp().unsqueeze(-1) : at::Tensor(), at::Tensor(), at::Tensor(),
                    c10::SymInt(query.size(2)), c10::SymInt(key.size(2)), at::zeros({}, at::kLong),
                    at::zeros({}, at::kLong), at::Tensor());
}

Three cudnn_attention_backward(const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key,
                               const at::Tensor& value, const at::Tensor& output, const at::Tensor& logsumexp,
                               const at::Tensor& /*seed*/, const at::Tensor& /*offset*/, const at::Tensor& /*bias*/,
                               const at::Tensor& /*cum_seq_q*/, const at::Tensor& /*cum_seq_k*/, int64_t queries,
                               int64_t keys, double /*dropout*/, bool causal, std::optional<double> scale) {
  TORCH_CHECK(queries == query.size(2) && keys == key.size(2), "cuDNN got the wrong lengths");
  const auto [of_query, of_key, of_value] =
      Attention(query, key, value, scale, -1, causal ? 0 : -1).backward(grad, output, logsumexp.squeeze(-1));
  return {at::empty_like(query).copy_(of_query), at::empty_like(key).copy_(of_key),
          at::empty_like(value).copy_(of_value)};
}

/// As on an H100, where LibTorch prefers cuDNN.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const OptionalTensor& mask, double dropout, bool causal, std::optional<double> /*scale*/,
                         bool /*grouped*/) {
  const at::Context& context = at::globalContext();
  const bool is_usual = !(mask && mask->defined()) && dropout == 0 && query.size(3) == value.size(3) &&
                        (!causal || query.size(2) == key.size(2));
  const bool allows_cudnn = context.userEnabledCuDNNSDP() && !context.deterministicAlgorithms();
  using enum at::SDPBackend;
  return static_cast<int64_t>(is_usual && allows_cudnn && suits_fused_attention(query, 128) ? cudnn_attention
                              : is_usual && context.userEnabledFlashSDP() && suits_fused_attention(query, 256)
                                  ? flash_attention
                                  : math);
}

at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                        const OptionalTensor& mask, double dropout, bool causal,
                                        std::optional<double> scale, bool grouped) {
  switch (static_cast<at::SDPBackend>(choose_attention(query, key, value, mask, dropout, causal, scale, grouped))) {
    case at::SDPBackend::cudnn_attention:
      return std::get<0>(at::_scaled_dot_product_cudnn_attention(query, key, value, {}, true, 0, causal, false, scale));
    case at::SDPBackend::flash_attention:
      return std::get<0>(at::_flash_attention_forward(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
                                                      {}, {}, query.size(2), key.size(2), 0, causal, false, scale))
          .transpose(1, 2);
    default:
      return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale, grouped);
  }
}

}  // namespace

void register_cuda_operators() {
  static auto stand_ins = MAKE_TORCH_LIBRARY_IMPL(aten, PrivateUse2);
  static_assert(kCudaStandIns == c10::DispatchKey::PrivateUse2);
  stand_ins.impl("mm.dtype_out", wide_mm);
  stand_ins.impl("addmm.dtype_out", wide_addmm);
  stand_ins.impl("_grouped_mm", grouped_mm);
  stand_ins.impl("native_layer_norm_backward", layer_norm_backward);
  stand_ins.impl("_fused_rms_norm_backward", rms_norm_backward);
  for (const char* name : {"_flash_attention_forward", "_flash_attention_backward"})
    stand_ins.impl(name, torch::CppFunction::makeFromBoxedFunction<&flash_attention>());
  stand_ins.impl("_scaled_dot_product_cudnn_attention", cudnn_attention);
  stand_ins.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_attention_backward);

  static auto on_host = MAKE_TORCH_LIBRARY_IMPL(aten, PrivateUse1);
  static auto above = MAKE_TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1);
  on_host.impl("_fused_sdp_choice", choose_attention);
  for (torch::Library* library : {&on_host, &above})
    library->impl("scaled_dot_product_attention", scaled_dot_product_attention);
}

}  // namespace braid::mock
