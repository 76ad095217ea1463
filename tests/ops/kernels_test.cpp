// Each operator against its plain form in float64: on the CPU's kernels for every SIMD target that this processor has,
// and on the kernels for other devices.

#include <braid/ops/adamw.h>
#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include "kernels/cpu/processor.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/targets.h"
#include "ops/cpu_kernels.h"
#include "tests/helpers/parity.h"
#include "tests/mock/mock.h"

#include <hwy/targets.h>

#include <limits>
#include <random>

namespace braid::test {
namespace {

using Operator = std::function<at::Tensor(const Tensors&)>;

// The autograd engine learns of devices only before its first backward.
struct WithMockDevice : ::testing::Environment {
  void SetUp() override {
    mock::reset();
    ops::check_gpu_kernels({mock::kDevice, 0});  // The host waits for these checks, and for no operator after them.
  }
};
[[maybe_unused]] const auto* const kWithMockDevice = ::testing::AddGlobalTestEnvironment(new WithMockDevice);

at::Tensor rope_table(int64_t length, int64_t head_dim, at::Device device) {
  return ops::RopeTable(ops::rope_frequencies(head_dim, 100)).rows(length, device);
}

at::Tensor indices_below(int64_t count, at::IntArrayRef shape) {
  return (random(shape, 7).abs() * 1e4).to(at::kLong) % count;
}

/// The output, and the gradient of each input that is in the bit set `wanted`.
Tensors differentiate(const Operator& op, const Tensors& values, at::Device device, at::ScalarType dtype,
                      unsigned wanted) {
  Tensors inputs;
  Tensors leaves;
  for (size_t i = 0; i < values.size(); ++i) {
    inputs.push_back(values[i].to(dtype).to(device).detach());
    if ((wanted >> i & 1U) != 0) leaves.push_back(inputs.back().requires_grad_());
  }
  mock::take_timeline(0);
  const at::Tensor output = op(inputs);
  const mock::Timeline timeline = mock::take_timeline(0);
  EXPECT_EQ(timeline.host_waits.size(), std::ranges::count(timeline.launches, "upload", &mock::Launch::name))
      << "the host waited for the device, other than to upload the test's own tensors";
  const bool fused = output.grad_fn()->name().ends_with("Backward");  // ATen's end in a digit.
  if (device.is_cpu()) {
    EXPECT_EQ(fused, dtype != at::kDouble) << output.grad_fn()->name();
  }
  const at::Tensor grad = random(output.sizes(), 99).to(at::kBFloat16).to(output.options());
  Tensors results = torch::autograd::grad({output}, leaves, {grad});
  for (const at::Tensor& result : results) EXPECT_EQ(result.scalar_type(), dtype);
  results.push_back(output.detach());
  for (at::Tensor& result : results) result = result.cpu();
  return results;
}

void expect_plain_on(at::Device device, const Operator& op, const Tensors& values, at::ScalarType dtype,
                     unsigned wanted) {
  Tensors rounded;
  for (const at::Tensor& value : values) rounded.push_back(value.to(dtype));
  const Tensors actual = differentiate(op, rounded, device, dtype, wanted);
  const Tensors expected = differentiate(op, rounded, at::kCPU, at::kDouble, wanted);
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(close(actual[i], expected[i], dtype == at::kFloat ? 2e-6 : 1e-2))
        << "result " << i << " in " << dtype << " from " << values.front().sizes() << ", inputs wanted " << wanted;
  }
}

constexpr int64_t kOtherDevice = 0;
const bool kHasBfloat16Products = ops::cpu::has_bfloat16_products();  // Before any test limits the targets.

std::vector<int64_t> all_targets() {
  auto targets = hwy::SupportedAndGeneratedTargets();
  targets.push_back(kOtherDevice);
  return targets;
}

class Kernels : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    ops::detail::override_arithmetic(std::nullopt);
  }

  /// Runs `check` with bfloat16 multiplied in each way that the target can run.
  static void in_each_arithmetic(const std::function<void()>& check) {
    using ops::cpu::Arithmetic;
    for (const Arithmetic arithmetic : {Arithmetic::Float32, Arithmetic::Bfloat16Pairs}) {
      const bool pairs = arithmetic == Arithmetic::Bfloat16Pairs;
      if (pairs && (GetParam() == kOtherDevice || (GetParam() == HWY_AVX3 && !kHasBfloat16Products))) continue;
      SCOPED_TRACE(pairs ? "in pairs" : "widened");
      ops::detail::override_arithmetic(arithmetic);
      check();
    }
  }

  static at::Device device() { return GetParam() == kOtherDevice ? at::Device(mock::kDevice, 0) : at::kCPU; }

  /// In both dtypes, and with each input as the only one that needs a gradient.
  static void expect_plain(const Operator& op, const Tensors& values) {
    expect_plain_on(device(), op, values, at::kFloat, ~0U);
    in_each_arithmetic([&] { expect_plain_on(device(), op, values, at::kBFloat16, ~0U); });
    for (size_t i = 0; values.size() > 1 && i < values.size(); ++i)
      expect_plain_on(device(), op, values, at::kFloat, 1U << i);
  }
};

INSTANTIATE_TEST_SUITE_P(OnEachTarget, Kernels, ::testing::ValuesIn(all_targets()), [](const auto& target) {
  return target.param == kOtherDevice ? "OtherDevice" : hwy::TargetName(target.param);
});

/// Checks products of random sizes and layouts, and that they write nothing around their outputs.
void expect_right_products(at::ScalarType of_factors, at::ScalarType of_output) {
  std::mt19937 generator(1);
  const auto side = [&] { return static_cast<int64_t>(1 + generator() % (generator() % 3 == 0 ? 700 : 70)); };
  // A term that is read from beside a factor makes the result NaN.
  const auto inside_nans = [&](int64_t rows, int64_t columns) {
    const at::Tensor frame = at::full({rows + 2, columns + 3}, NAN, of_factors);
    return frame.narrow(0, 1, rows).narrow(1, 1, columns).copy_(random({rows, columns}, generator()));
  };
  const auto matrix = [&](int64_t rows, int64_t columns) {
    return generator() % 2 == 0 ? inside_nans(rows, columns) : inside_nans(columns, rows).t();
  };
  for (int trial = 0; trial < 48; ++trial) {
    const int64_t rows = trial < 4 ? 1300 : side();
    const int64_t columns = side();
    const int64_t depth = side();
    const at::Tensor left = matrix(rows, depth);
    const at::Tensor right = matrix(depth, columns);
    const at::Tensor frame = random({rows + 2, columns + 2}, 1).to(of_output);
    const at::Tensor output = frame.narrow(0, 1, rows).narrow(1, 1, columns);
    const at::Tensor addend =
        Tensors{{}, output, random({rows, columns}, 2).to(of_output), random({columns}, 3).to(of_output)}[trial % 4];
    const at::Tensor expected = frame.to(at::kDouble);
    const at::Tensor inside = expected.narrow(0, 1, rows).narrow(1, 1, columns);
    inside.copy_(left.to(at::kDouble).mm(right.to(at::kDouble)));
    if (addend.defined()) inside.add_(addend);

    ops::detail::tiled_product(output, left, right, addend);
    // A bfloat16 output is rounded once, and so differs from the exact result, rounded, in very few elements.
    EXPECT_TRUE(close(frame, expected.to(of_output), of_output == at::kFloat ? 1e-6 : 3e-4))
        << rows << " x " << depth << " x " << columns << " into " << of_output;
  }
}

TEST_P(Kernels, ProductAtAnySizeAndInAnyOrder) { expect_right_products(at::kFloat, at::kFloat); }

TEST_P(Kernels, ProductOfBfloat16SumsInFloat32) {
  in_each_arithmetic([] {
    for (const auto of_output : {at::kFloat, at::kBFloat16}) expect_right_products(at::kBFloat16, of_output);
  });
}

TEST_P(Kernels, RoundsToBfloat16AsLibTorchDoes) {
  // Every upper half, with lower halves on both sides of a tie.
  const at::Tensor lower = at::tensor({0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF});
  const at::Tensor bits = (at::arange(-0x8000, 0x8000).unsqueeze(1) * 0x10000 + lower).flatten().slice(0, 1);
  const at::Tensor values = bits.to(at::kInt).view(at::kFloat);
  const at::Tensor rounded = at::empty_like(values, at::kBFloat16);
  ops::cpu::convert(ops::detail::elements_of(values), ops::detail::elements_of(rounded), values.numel());
  EXPECT_TRUE(at::allclose(rounded, values.to(at::kBFloat16), 0, 0, /*equal_nan=*/true));
}

TEST_P(Kernels, Linear) {
  for (const auto& [rows, in, out] : {std::tuple{1, 1, 1}, {3, 7, 5}, {37, 65, 49}}) {
    const at::Tensor input = random({2, rows, in}, 1);
    expect_plain([](const Tensors& x) { return ops::linear(x[0], x[1], x[2], x[3]); },
                 {input, random({in, out}, 2).t(), random({out}, 3), random({2, rows, out}, 4)});
    expect_plain([](const Tensors& x) { return ops::packed_linear(x[0], {x[1], x[2], x[3]}); },
                 {input.transpose(0, 1), random({out, in}, 2), random({3, in}, 3), random({33, in}, 4)});
    expect_plain([](const Tensors& x) { return ops::packed_linear(x[0], {x[1], x[2]}, x[3]); },
                 {input, random({out, in}, 2), random({33, in}, 3), random({out + 33}, 4)});
    expect_plain([](const Tensors& x) { return ops::add_bias(x[0], x[1]); }, {input, random({in}, 2)});
  }
  expect_plain([](const Tensors& x) { return ops::linear(x[0], x[1]); }, {random({5}, 1), random({3, 5}, 2)});
}

TEST_P(Kernels, Embedding) {
  const at::Tensor tokens = indices_below(11, {3, 200}).to(at::kInt).t();
  expect_plain([&](const Tensors& x) { return ops::embedding(tokens.to(x[0].device()), x[0]); }, {random({13, 9}, 1)});
  expect_plain([&](const Tensors& x) { return ops::embedding(tokens.to(x[0].device()), x[0], /*padding_row=*/4); },
               {random({13, 9}, 1)});
}

TEST_P(Kernels, RmsNorm) {
  for (const int64_t width : {2, 15, 16, 67, 1100}) {
    for (const double offset : {0, 1}) {
      expect_plain([=](const Tensors& x) { return ops::rms_norm(x[0], x[1], 0.01, offset); },
                   {random({3, width, 23}, 1).transpose(1, 2), random({width}, 2)});
    }
  }
}

TEST_P(Kernels, RmsNormWithAnAdditionBeforeOrAfterIt) {
  for (const int64_t width : {15, 64}) {
    const Tensors values{random({3, 7, width}, 1), random({3, 7, width}, 2), random({width}, 3)};
    expect_plain([](const Tensors& x) { return ops::rms_norm(x[0], x[2], 0.01, 1, x[1]); }, values);
    const auto of_sum = [](const Tensors& x) {
      const auto [sum, normalised] = ops::add_rms_norm(x[0], x[1], x[2], 0.01, 0, 0.5);
      return ops::rms_norm(normalised, x[2], 0.01, 0, sum);
    };
    expect_plain(of_sum, values);
  }
}

TEST_P(Kernels, LayerNorm) {
  for (const int64_t width : {7, 16, 67, 1100}) {
    const Tensors values{1 + random({3, width, 23}, 1).transpose(1, 2), random({width}, 2), random({width}, 3)};
    expect_plain([](const Tensors& x) { return ops::layer_norm(x[0], x[1], x[2], 0.01); }, values);
    expect_plain([](const Tensors& x) { return ops::layer_norm(x[0], x[1], {}, 0.01); }, {values[0], values[1]});
  }
}

TEST_P(Kernels, GeluTanh) {
  for (const int64_t width : {1, 16, 67}) {
    for (const double scale : {1, 60}) {
      expect_plain([](const Tensors& x) { return ops::gelu_tanh(x[0]); }, {scale * random({3, 23, width}, 1)});
    }
  }
}

TEST_P(Kernels, SwigluAndGeglu) {
  for (const int64_t width : {1, 15, 16, 67, 1100}) {
    for (const double scale : {1, 60}) {
      for (const auto gated : {ops::swiglu, ops::geglu})
        expect_plain([=](const Tensors& x) { return gated(x[0]); }, {scale * random({3, 23, 2 * width}, 1)});
    }
  }
}

TEST_P(Kernels, Rope) {
  for (const int64_t rotated : {2, 16, 22, 64}) {
    for (const int64_t head_dim : {rotated, rotated + 5}) {
      expect_plain([&](const Tensors& x) { return ops::rope(x[0], rope_table(7, rotated, x[0].device())); },
                   {random({2, 3, 7, head_dim}, 1).transpose(1, 2)});
    }
  }
}

TEST_P(Kernels, Attention) {
  struct Shape {
    int64_t batch, length, heads, kv_heads, head_dim;
  };
  for (const Shape& shape : {Shape{2, 2, 1, 1, 2}, Shape{1, 17, 3, 1, 6}, Shape{2, 64, 2, 2, 16},
                             Shape{1, 131, 4, 1, 34}, Shape{2, 97, 6, 2, 64}, Shape{1, 200, 2, 2, 130}}) {
    const at::Tensor kept = random({shape.batch, shape.heads, shape.length, shape.length}, 4) > -0.7;
    const auto heads = [&](int64_t count, uint64_t seed) {
      return random({shape.batch, count, shape.length, shape.head_dim}, seed).transpose(1, 2);
    };
    const Tensors qkv{heads(shape.heads, 1), heads(shape.kv_heads, 2), heads(shape.kv_heads, 3)};
    expect_plain([](const Tensors& x) { return ops::attention(x[0], x[1], x[2]); }, qkv);
    expect_plain(
        [&](const Tensors& x) {
          return ops::attention(x[0], x[1], x[2],
                                {.scale = 0.1, .dropout_mask = kept.to(x[0].device()), .dropout = 0.25});
        },
        qkv);
    expect_plain(
        [&](const Tensors& x) {
          return ops::packed_attention(x[0], shape.heads, shape.kv_heads,
                                       {rope_table(shape.length, shape.head_dim, x[0].device())});
        },
        {at::cat(qkv, 2).flatten(2)});
  }
  const at::Tensor odd = random({1, 9, 5, 2}, 1).transpose(2, 3);
  expect_plain([](const Tensors& x) { return ops::attention(x[0], x[0], x[0]); }, {odd});
  expect_plain([](const Tensors& x) { return ops::packed_attention(x[0], 2, 1); }, {random({2, 1, 12}, 1)});
}

TEST_P(Kernels, AttentionWithAWindowASoftCapAndAPartialRope) {
  const Tensors qkv{random({1, 210, 4 * 20}, 1)};
  // Windows on each side of the widths of the kernel's tiles.
  for (const int64_t window : {2, 15, 16, 17, 63, 64, 65, 81, 150}) {
    const auto attend = [&](const Tensors& x) {
      const double cap = std::array{0.0, 1.5, 50.0}.at(window % 3);
      return ops::packed_attention(
          x[0], 2, 1, {.rope_table = rope_table(210, 12, x[0].device()), .window = window, .soft_cap = cap});
    };
    expect_plain(attend, qkv);
  }
}

TEST_P(Kernels, AttentionWithMoreKeysThanQueriesAndValuesOfTheirOwnWidth) {
  // Offsets on each side of the widths of the kernel's tiles.
  for (const int64_t offset : {1, 15, 16, 49, 64, 130}) {
    const int64_t keys = offset + 70;
    const auto attend = [&](const Tensors& x) {
      return ops::attention(x[0], x[1], x[2],
                            {.rope_table = rope_table(keys, 12, x[0].device()),
                             .query_offset = offset,
                             .window = offset % 7 == 0 ? 33 : 0});
    };
    expect_plain(attend, {random({1, 70, 2, 20}, 1), random({1, keys, 1, 20}, 2),
                          random({1, keys, 1, offset % 2 == 0 ? 9 : 40}, 3)});
  }
}

TEST_P(Kernels, LinearCrossEntropyWithASoftCap) {
  const at::Tensor targets = indices_below(67, {40}).masked_fill(at::arange(40) % 6 == 1, ops::kIgnoreIndex);
  for (const double cap : {1.5, 30.0}) {
    const auto loss = [&](const Tensors& x) {
      return ops::linear_cross_entropy(x[0], x[1], targets.to(x[0].device()), {}, cap);
    };
    expect_plain(loss, {random({40, 9}, 1), 0.5 * random({67, 9}, 2)});
  }
}

TEST_P(Kernels, AttentionWithScoresThatOverflowAnExponential) {
  const at::Tensor qkv = 12 * random({1, 150, 48}, 1);
  EXPECT_TRUE(close(ops::packed_attention(qkv, 1, 1), ops::packed_attention(qkv.to(at::kDouble), 1, 1), 1e-5));
}

TEST_P(Kernels, CrossEntropy) {
  for (const int64_t classes : {2, 15, 16, 257, 5003}) {
    at::Tensor targets = indices_below(classes, {3, 11});
    targets.select(1, 4).fill_(ops::kIgnoreIndex);
    for (const double scale : {1, 100}) {
      expect_plain([&](const Tensors& x) { return ops::cross_entropy(x[0], targets.to(x[0].device())); },
                   {scale * random({3, 11, classes}, 1)});
    }
    expect_plain([&](const Tensors& x) { return ops::softmax_terms(x[0], targets.to(x[0].device())); },
                 {random({3, 11, classes}, 1)});
    expect_plain([&](const Tensors& x) { return ops::linear_cross_entropy(x[0], x[1], targets.to(x[0].device())); },
                 {random({3, 9, 11}, 1).transpose(1, 2), 0.3 * random({9, classes}, 2).t()});
  }
  at::Tensor masked = random({4, 21}, 1);
  masked.narrow(1, 10, 11).fill_(-std::numeric_limits<float>::infinity());
  expect_plain([](const Tensors& x) { return ops::cross_entropy(x[0], indices_below(10, {4}).to(x[0].device())); },
               {masked});
}

TEST_P(Kernels, NanReachesTheResult) {
  const at::Tensor input = random({1, 20, 48}, 1);
  input[0][3][17] = std::nan("");
  for (const at::Tensor& result :
       {ops::packed_attention(input, 1, 1), ops::swiglu(input), ops::rms_norm(input, at::ones(48), 1e-5),
        ops::cross_entropy(input, at::zeros({1, 20}, at::kLong)), ops::sum_of_squares(input)}) {
    EXPECT_TRUE(result.isnan().any().item<bool>()) << result.sizes();
  }
}

TEST_P(Kernels, AdamWEqualsLibTorchs) {
  for (const int64_t size : {1, 15, 70001}) {
    const at::Tensor start = random({size}, 1);
    const at::Tensor expected = start.to(at::kDouble).requires_grad_();
    torch::optim::AdamW optimizer({expected}, torch::optim::AdamWOptions(0.1).betas({0.8, 0.9}).weight_decay(0.3));
    // Fused, and in the plain form that strided and narrow parameters take.
    const Tensors params{start.clone().to(device()), at::stack({start, start}, 1).to(device()).select(1, 0),
                         start.to(device(), at::kBFloat16)};
    std::vector<Tensors> moments;
    for (const at::Tensor& param : params) moments.push_back({at::zeros_like(param), at::zeros_like(param)});
    for (int64_t step = 1; step <= 3; ++step) {
      const at::Tensor grad = random({size}, 1 + step).to(at::kBFloat16);
      expected.mutable_grad() = 0.5 * grad.to(at::kDouble);
      optimizer.step();
      for (size_t i = 0; i < params.size(); ++i) {
        ops::adamw(params[i], (step == 2 ? grad : grad.to(at::kFloat)).to(device()), moments[i][0], moments[i][1],
                   {.lr = 0.1, .beta1 = 0.8, .beta2 = 0.9, .weight_decay = 0.3, .step = step, .grad_scale = 0.5});
      }
    }
    EXPECT_TRUE(close(params[0].cpu(), expected, 1e-6));
    EXPECT_TRUE(close(params[1].cpu(), expected, 1e-6));
    EXPECT_TRUE(close(params[2].cpu(), expected, 2e-2));
  }
}

TEST_P(Kernels, SumOfSquares) {
  for (const at::Tensor& tensor :
       {random({}, 1), random({0}, 1), random({5, 3}, 1).t(), random({200003}, 1), random({77}, 1).to(at::kBFloat16)}) {
    EXPECT_TRUE(close(ops::sum_of_squares(tensor), tensor.to(at::kDouble).square().sum(), 1e-6));
  }
}

}  // namespace
}  // namespace braid::test
