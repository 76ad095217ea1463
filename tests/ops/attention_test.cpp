// Attention's options, against a masked softmax over all scores.

#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/mock/mock.h"
#include "tests/ops/peak_bytes.h"

#include <optional>
#include <random>

namespace braid::test {
namespace {

at::Tensor naive_attention(Tensors qkv, const ops::AttentionOptions& options) {
  const auto keys = at::arange(qkv[1].size(1));
  const auto queries = at::arange(qkv[0].size(1)) + options.query_offset;
  if (options.rope_table.defined()) {
    qkv[0] = ops::rope(qkv[0], options.rope_table.index_select(0, queries));
    qkv[1] = ops::rope(qkv[1], options.rope_table);
  }
  for (const int i : {1, 2}) qkv[i] = qkv[i].repeat_interleave(qkv[0].size(2) / qkv[i].size(2), 2);
  auto scores = at::einsum("bqhd,bkhd->bhqk", {qkv[0], qkv[1]}) * options.scale.value_or(1 / std::sqrt(qkv[0].size(3)));
  if (options.soft_cap > 0) scores = options.soft_cap * (scores / options.soft_cap).tanh();
  const auto distance = queries.unsqueeze(1) - keys;
  auto hidden = options.window > 0 ? (distance < 0) | (distance >= options.window) : distance < 0;
  if (const auto& ids = options.segments; ids.defined()) {
    hidden = hidden | (ids.index_select(1, queries).unsqueeze(2) != ids.unsqueeze(1)).unsqueeze(1);
  }
  auto weights = scores.masked_fill(hidden, -INFINITY).softmax(-1);
  if (options.dropout_mask.defined()) weights = weights * options.dropout_mask / (1 - options.dropout);
  return at::einsum("bhqk,bkhd->bqhd", {weights, qkv[2]});
}

TEST(Attention, EqualsAMaskedSoftmaxWithRandomOptions) {
  std::mt19937 generator(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(generator() % limit); };
  const auto sometimes = [&] { return below(3) == 0; };
  for (int trial = 0; trial < 40; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t batch = 1 + below(2);
    const int64_t queries = trial % 5 == 0 ? 257 + below(60) : 2 + below(70);
    const int64_t kv_heads = 1 + below(2);
    const int64_t heads = kv_heads * (1 + below(2));
    const int64_t head_dim = 2 + (2 * below(6));
    ops::AttentionOptions options;
    if (sometimes()) options.query_offset = below(50);
    const int64_t keys = options.query_offset + queries + (below(5) == 0 ? 9 : 0);
    const int64_t rotated = std::max<int64_t>(head_dim - (trial % 2 * 4), 2);
    if (sometimes()) options.rope_table = ops::RopeTable(ops::rope_frequencies(rotated, 100)).rows(keys, at::kCPU);
    if (sometimes()) options.segments = (random({batch, keys}, trial) > 1.5).cumsum(1);
    if (sometimes()) options.window = 2 + below(keys);
    if (sometimes()) options.scale = 0.2;
    if (sometimes()) options.soft_cap = 1.5;
    if (sometimes()) {
      options.dropout_mask = random({batch, heads, queries, keys}, trial) > -1;
      options.dropout = 0.16;
    }
    const Tensors values{random({batch, queries, heads, head_dim}, 1), random({batch, keys, kv_heads, head_dim}, 2),
                         random({batch, keys, kv_heads, sometimes() ? 5 : head_dim}, 3)};
    const auto results = [&](at::Device device, at::ScalarType dtype, const auto& attend) {
      Tensors qkv;
      for (const at::Tensor& value : values) qkv.push_back(value.to(device, dtype).detach().requires_grad_());
      ops::AttentionOptions moved = options;
      for (at::Tensor* tensor : {&moved.rope_table, &moved.segments, &moved.dropout_mask}) {
        if (tensor->defined()) *tensor = tensor->to(device);
      }
      const at::Tensor output = attend(qkv, moved);
      Tensors all = torch::autograd::grad({output}, qkv, {random(output.sizes(), 4).to(output.options())});
      all.push_back(output.detach());
      return all;
    };
    const Tensors expected = results(at::kCPU, at::kDouble, naive_attention);
    const auto expect_naive = [&](at::Device device) {
      const Tensors actual = results(device, at::kFloat, [](const Tensors& qkv, const ops::AttentionOptions& moved) {
        return ops::attention(qkv[0], qkv[1], qkv[2], moved);
      });
      for (size_t i = 0; i < actual.size(); ++i)
        EXPECT_TRUE(close(actual[i].cpu(), expected[i], 2e-6)) << i << " on " << device;
    };
    expect_naive(at::kCPU);
    expect_naive(at::Device(mock::kDevice, 0));
    const ops::PlainScope plain;
    expect_naive(at::kCPU);
  }
}

TEST(Attention, WithAQueryOffsetGivesTheSameBitsOnAnyNumberOfThreads) {
  const int before = at::get_num_threads();
  const auto results = [](int threads) {
    at::set_num_threads(threads);
    Tensors qkv{random({1, 90, 3, 24}, 1), random({1, 211, 1, 24}, 2), random({1, 211, 1, 16}, 3)};
    for (const at::Tensor& tensor : qkv) tensor.requires_grad_();
    const at::Tensor output = ops::attention(qkv[0], qkv[1], qkv[2], {.query_offset = 121});
    const Tensors grads = torch::autograd::grad({output}, qkv, {random(output.sizes(), 4)});
    return at::cat({output.flatten(), grads[0].flatten(), grads[1].flatten(), grads[2].flatten()});
  };
  EXPECT_TRUE(results(1).equal(results(3)));
  at::set_num_threads(before);
}

TEST(Attention, TakesItsOptionsInThePackedLayout) {
  const at::Tensor qkv = random({2, 30, 32}, 1).requires_grad_();
  const ops::AttentionOptions options{.window = 7, .soft_cap = 2};
  const at::Tensor actual = ops::packed_attention(qkv, 2, 1, options);
  const at::Tensor expected =
      naive_attention(qkv.unflatten(2, {4, 8}).split_with_sizes({2, 1, 1}, 2), options).flatten(2);
  EXPECT_TRUE(close(actual, expected));
  EXPECT_TRUE(close(torch::autograd::grad({actual.sin().sum()}, {qkv})[0],
                    torch::autograd::grad({expected.sin().sum()}, {qkv})[0]));
}

TEST(Attention, NeedsMemoryLinearInTheLengthWhereNoFusedKernelServes) {
  const auto peak = [](int64_t length) {
    const at::Tensor qkv = random({1, length, 24}, 1).requires_grad_();
    return peak_bytes([&] {
      ops::packed_attention(qkv, 1, 1, {.segments = at::zeros({1, length}, at::kLong), .soft_cap = 2}).sum().backward();
    });
  };
  const int64_t shorter = peak(512);
  EXPECT_GT(shorter, 0);
  EXPECT_LT(peak(2048), 5 * shorter);
}

TEST(Attention, RefusesOptionsThatDoNotFit) {
  const at::Tensor heads = random({1, 4, 2, 8}, 1);
  const auto with = [&](const ops::AttentionOptions& options) {
    return [=] { ops::attention(heads, heads, heads, options); };
  };
  EXPECT_THAT(with({.query_offset = 1}), throws("4 queries", "4 keys", "query_offset is 1"));
  EXPECT_THAT(with({.segments = at::zeros({1, 3}, at::kLong)}), throws("segments", "[1, 4]"));
  EXPECT_THAT(with({.segments = at::zeros({1, 4})}), throws("segments", "integers", "Float"));
  EXPECT_THAT(with({.window = -1}), throws("window", "-1"));
  EXPECT_THAT(with({.scale = 0}), throws("scale", "positive"));
  EXPECT_THAT(with({.soft_cap = -1}), throws("soft_cap", "-1"));
  EXPECT_THAT(with({.dropout = 0.5}), throws("no dropout_mask"));
  EXPECT_THAT(with({.dropout_mask = at::ones({1, 2, 4, 4})}), throws("dropout_mask", "Bool"));
}

}  // namespace
}  // namespace braid::test
