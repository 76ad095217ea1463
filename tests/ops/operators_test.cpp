// What every operator promises besides its numbers.

#include <braid/ops/adamw.h>
#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/ir/ir.h>

namespace braid::test {
namespace {

/// Every differentiable operator once, from a weight [96, 96] and a norm's weight [96] to a loss.
at::Tensor through_all(const at::Tensor& tokens, const at::Tensor& weight, const at::Tensor& norm) {
  const at::Tensor normed = ops::rms_norm(ops::embedding(tokens, weight), norm, 1e-5);
  const at::Tensor gated = ops::swiglu(ops::packed_linear(normed, {weight, weight}));
  const at::Tensor table = ops::RopeTable(ops::rope_frequencies(16, 100)).rows(tokens.size(1), at::kCPU);
  const at::Tensor heads = ops::rope(ops::linear(gated, weight, norm).unflatten(2, {6, 16}), table);
  const at::Tensor attended = ops::attention(heads, heads, heads).flatten(2);
  const at::Tensor mixed = ops::add_bias(ops::gelu_tanh(ops::layer_norm(attended, norm, norm, 1e-5)), norm);
  const at::Tensor kept = (at::arange(tokens.size(1)) % 5 > 0).expand({tokens.size(0), 4, tokens.size(1), -1});
  const at::Tensor narrow =
      ops::packed_attention(mixed, 4, 1, {.rope_table = table, .dropout_mask = kept, .dropout = 0.2});
  const at::Tensor first = ops::cross_entropy(narrow, tokens % 64);
  return first + ops::linear_cross_entropy(mixed, weight, tokens);
}

class Operators : public ::testing::Test {
 protected:
  at::Tensor loss() const { return through_all(tokens, weight, norm); }

  at::Tensor tokens = (at::arange(600) * 7 % 96).view({4, 150});
  at::Tensor weight = (0.1 * random({96, 96}, 1)).requires_grad_();
  at::Tensor norm = random({96}, 2).requires_grad_();
};

TEST_F(Operators, AreOneNodeEachInATrace) {
  const auto function = [](torch::jit::Stack in) {
    return torch::jit::Stack{through_all(in[0].toTensor(), in[1].toTensor(), in[2].toTensor())};
  };
  const auto traced = torch::jit::tracer::trace({tokens, weight, norm}, function, [](const auto&) { return ""; });
  std::vector<std::string> ours;
  for (const auto* node : traced.first->graph->nodes()) {
    const std::string kind = node->kind().toQualString();
    if (kind.starts_with("braid::")) ours.push_back(kind.substr(7));
  }
  EXPECT_THAT(ours, ::testing::ElementsAre("embedding", "rms_norm", "packed_linear", "swiglu", "linear", "rope",
                                           "attention", "layer_norm", "gelu_tanh", "add_bias", "packed_attention",
                                           "cross_entropy", "linear_cross_entropy"));
}

TEST_F(Operators, GiveTheSameBitsWithAnyNumberOfThreads) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] {
    at::set_num_threads(threads);
    ops::set_reproducible(false);
  });
  ops::set_reproducible(true);
  // With one sequence, attention has fewer key heads than threads.
  for (const at::Tensor& batch : {tokens, tokens.view({1, 600}), tokens.slice(1, 0, 3)}) {
    for (const auto dtype : {at::kFloat, at::kBFloat16}) {
      const auto results = [&](int threads) {
        at::set_num_threads(threads);
        const at::Tensor total = through_all(batch, weight.to(dtype), norm.to(dtype));
        const Tensors grads = torch::autograd::grad({total}, {weight, norm});
        return at::cat({total.view(1), grads[0].flatten(), grads[1]});
      };
      const at::Tensor alone = results(1);
      for (const int threads : {2, 3, 5})
        EXPECT_TRUE(at::equal(results(threads), alone)) << threads << " threads, " << batch.sizes();
    }
  }
}

TEST_F(Operators, RunWithoutGradientsAndInInferenceMode) {
  const at::Tensor expected = loss();
  {
    const at::NoGradGuard no_grad;
    EXPECT_FALSE(loss().requires_grad());
  }
  const c10::InferenceMode inference;
  EXPECT_TRUE(at::equal(loss(), expected));
}

TEST_F(Operators, RunUnderAutocast) {
  const at::Tensor expected = loss();
  const at::Tensor actual = [&] {
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const auto restore = c10::make_scope_exit([] {
      at::autocast::set_autocast_enabled(at::kCPU, false);
      at::autocast::clear_cache();
    });
    EXPECT_EQ(ops::packed_attention(weight.unsqueeze(0), 2, 2).scalar_type(), at::kBFloat16);
    return ops::linear_cross_entropy(ops::embedding(tokens, weight), weight, tokens) + loss();
  }();
  const at::Tensor both = ops::cross_entropy(at::linear(at::embedding(weight, tokens), weight), tokens) + expected;
  EXPECT_TRUE(close(actual, both, 1e-2));
  EXPECT_TRUE(close(torch::autograd::grad({actual}, {weight})[0], torch::autograd::grad({both}, {weight})[0], 5e-2));
}

TEST_F(Operators, AcceptAnEmptyBatch) {
  const at::Tensor nothing = through_all(tokens.narrow(0, 0, 0), weight, norm);
  nothing.backward();
  EXPECT_EQ(nothing.item<float>(), 0);
  EXPECT_EQ(weight.grad().count_nonzero().item<int64_t>(), 0);
}

TEST_F(Operators, HaveSecondDerivativesOnlyInTheirPlainForms) {
  const auto second_derivative = [&] {
    const at::Tensor output = ops::rms_norm(weight, norm, 1e-5).square().sum();
    return torch::autograd::grad({torch::autograd::grad({output}, {norm}, {}, true, true)[0].sum()}, {norm})[0];
  };
  EXPECT_THAT(second_derivative, throws("RmsNormBackward", "PlainScope"));
  const ops::PlainScope plain;
  EXPECT_TRUE(close(second_derivative(), 2 * ops::rms_norm(weight, at::ones(96), 1e-5).square().sum(0)));
}

TEST_F(Operators, NoticeAWeightThatWasUpdatedBeforeBackward) {
  const at::Tensor stale = loss();
  ops::adamw(weight, at::ones_like(weight), at::zeros_like(weight), at::zeros_like(weight), {});
  EXPECT_THAT([&] { stale.backward(); }, throws<c10::Error>("modified by an inplace operation"));
}

TEST_F(Operators, FreeWhatTheySaved) {
  const auto storage_of = [](const at::Tensor& tensor) { return tensor.storage().getWeakStorageImpl(); };
  const at::Tensor qkv = weight.view({1, 96, 96});
  const auto unused = storage_of(ops::packed_attention(qkv, 2, 2));
  EXPECT_TRUE(unused.expired());

  at::Tensor output = ops::packed_attention(qkv, 2, 2);
  const auto used = storage_of(output);
  output = output.sum();
  EXPECT_FALSE(used.expired());
  output.backward();
  EXPECT_TRUE(used.expired());
}

TEST_F(Operators, RefuseArgumentsThatDoNotFit) {
  const at::Tensor heads = random({1, 4, 3, 8}, 1);
  const at::Tensor two = heads.narrow(2, 0, 2);
  EXPECT_THAT([&] { ops::linear(heads, weight); }, throws("linear's weight", "[96, 8]", "[96, 96]"));
  EXPECT_THAT([&] { ops::embedding(tokens + 1, weight); }, throws("token 96", "0 to 95"));
  EXPECT_THAT([&] { ops::embedding(norm, weight); }, throws("must be integers", "Float"));
  EXPECT_THAT([&] { ops::rms_norm(heads, norm, 0); }, throws("rms_norm's weight", "[8]"));
  EXPECT_THAT([&] { ops::swiglu(at::ones(3)); }, throws("2 * width"));
  EXPECT_THAT([&] { ops::rope(heads, at::ones({3, 8})); }, throws("RoPE table", "4 rows", "[3, 8]"));
  EXPECT_THAT([&] { ops::attention(heads, two, two); }, throws("3 heads", "2 key"));
  EXPECT_THAT([&] { ops::packed_attention(heads[0], 1, 1); }, throws("qkv", "[4, 3, 8]"));
  EXPECT_THAT([&] { ops::cross_entropy(norm, at::full({}, -1, at::kLong)); }, throws("target -1"));
  EXPECT_THAT([&] { ops::adamw(norm, norm, norm, norm, {.step = 0}); }, throws("from 1"));
}

}  // namespace
}  // namespace braid::test
