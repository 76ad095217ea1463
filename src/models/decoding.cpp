#include <braid/models/decoding.h>
#include <braid/ops/ops.h>

#include <ATen/ATen.h>

#include <utility>

namespace braid {
namespace {

thread_local Decoding* innermost_decoding = nullptr;

}  // namespace

Decoding::Decoding() : outer_(std::exchange(innermost_decoding, this)) {}

Decoding::~Decoding() { innermost_decoding = outer_; }

int64_t Decoding::position() { return innermost_decoding == nullptr ? 0 : innermost_decoding->position_; }

at::Tensor Decoding::attend(const void* site, const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                            ops::RopeTable* rope) {
  const int64_t start = position();
  const int64_t end = start + qkv.size(1);
  const at::Tensor table = rope == nullptr ? at::Tensor() : rope->rows(end, qkv.device()).slice(0, start);
  if (innermost_decoding == nullptr) return ops::packed_attention(qkv, heads, kv_heads, {table});

  auto parts = qkv.unflatten(2, {heads + (2 * kv_heads), -1}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
  for (const int i : {0, 1}) parts[i] = table.defined() ? ops::rope(parts[i], table) : parts[i];
  const at::Tensor fresh = at::stack({parts[1], parts[2]}).transpose(2, 3);
  at::Tensor& past = innermost_decoding->past_[site];
  if (!past.defined()) past = fresh.slice(3, 0, 0);
  if (past.size(3) < end) past = at::constant_pad_nd(past, {0, 0, 0, (2 * end) - past.size(3)});
  past.slice(3, start, end).copy_(fresh);

  const at::Tensor visible = at::ones({end - start, end}, qkv.options().dtype(at::kBool)).tril(start);
  return at::scaled_dot_product_attention(
             parts[0].transpose(1, 2), past[0].slice(2, 0, end), past[1].slice(2, 0, end), visible,
             /*dropout_p=*/0, /*is_causal=*/false, /*scale=*/{}, /*enable_gqa=*/heads != kv_heads)
      .transpose(1, 2)
      .flatten(2);
}

}  // namespace braid
