// The operators of a mixture of experts, against their definition in float64.

#include <braid/error.h>
#include <braid/nn/backward.h>
#include <braid/ops/experts.h>
#include <braid/ops/ops.h>

#include "autograd/tape.h"
#include "kernels/cpu/targets.h"
#include "tests/helpers/parity.h"
#include "tests/mock/mock.h"
#include "tests/ops/peak_bytes.h"

#include <ATen/Parallel.h>
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <random>

namespace braid::test {
namespace {

using ::testing::HasSubstr, ::testing::ThrowsMessage;

/// The values are the input, the weights of the choices, the residual, and the gate, up and down projections.
struct Mixture {
  Mixture(int64_t tokens, int64_t active, int64_t experts, int64_t dim, int64_t ffn, uint64_t seed)
      // The last expert gets no token, and some choices are -1.
      : choices(((random({tokens, active}, seed).abs() * 1e4).to(at::kLong) % std::max<int64_t>(experts, 1)) - 1) {
    using Shape = std::vector<int64_t>;
    for (const Shape& shape : {Shape{tokens, dim}, Shape{tokens, active}, Shape{tokens, dim}, Shape{experts, ffn, dim},
                               Shape{experts, ffn, dim}, Shape{experts, dim, ffn}}) {
      const double scale = shape.size() == 3 ? 1 / std::sqrt(shape[2]) : 1;
      values.push_back((scale * random(shape, ++seed)).to(at::kBFloat16));
    }
  }

  static at::Tensor by_operators(const Tensors& x, const at::Tensor& choices) {
    const ops::SortedTokens sorted = ops::sort_by_expert(x[0], choices, x[3].size(0));
    const at::Tensor counts = ops::counts_for_products(x[0], sorted.counts);
    const at::Tensor hidden = ops::swiglu(ops::grouped_linear(sorted.rows, {x[3], x[4]}, counts));
    return ops::combine_experts(ops::grouped_linear(hidden, x[5], counts), sorted.places, x[1], x[2]);
  }

  /// Runs every expert on every token, and keeps what was chosen.
  static at::Tensor by_definition(const Tensors& x, const at::Tensor& choices) {
    const at::Tensor outputs = at::matmul(at::silu(x[0].matmul(x[3].mT())) * x[0].matmul(x[4].mT()), x[5].mT());
    const at::Tensor shares = (x[1] * (choices == at::arange(x[3].size(0)).view({-1, 1, 1}))).sum(2, true);
    return x[2] + (outputs * shares).sum(0);
  }

  Tensors leaves(at::TensorOptions options) const {
    Tensors x;
    for (const at::Tensor& value : values) x.push_back(value.to(options).detach().requires_grad_());
    return x;
  }

  at::Tensor grad(at::TensorOptions options) const { return values[2].flip(0).to(options); }

  /// The gradients, and then the output.
  Tensors results(at::TensorOptions options, decltype(by_operators)* run = by_operators) const {
    const Tensors x = leaves(options);
    const at::Tensor output = run(x, choices.to(options.device()));
    Tensors all = torch::autograd::grad({output}, x, {grad(options)});
    all.push_back(output.detach());
    return all;
  }

  void expect_definition(const Tensors& actual, double tolerance) const {
    const Tensors expected = results(at::kDouble, by_definition);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(close(actual[i].cpu(), expected[i], tolerance))
          << "result " << i << " in " << actual[i].options() << " of " << choices.sizes() << ", " << values[3].sizes();
    }
  }

  void expect_definition_on(at::Device device) const {
    expect_definition(results(at::device(device).dtype(at::kFloat)), 3e-6);
    expect_definition(results(at::device(device).dtype(at::kBFloat16)), 3e-2);
  }

  at::Tensor choices;
  Tensors values;
};

const at::Device kMockGpu(mock::kDevice, 0);

TEST(ExpertOperators, MatchTheDefinitionAtRandomSizes) {
  std::mt19937 dice(1);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(dice() % most); };
  const auto targets = hwy::SupportedAndGeneratedTargets();
  for (uint64_t trial = 0; trial < 24; ++trial) {
    const int64_t unit = trial % 3 == 0 ? 8 : 1;
    const Mixture mixture(3 + up_to(trial % 2 == 0 ? 8 : 90), up_to(3), 2 + up_to(6), unit * (2 + up_to(40 / unit)),
                          unit * (2 + up_to(70 / unit)), trial);
    hwy::SetSupportedTargetsForTest(targets[trial % targets.size()]);
    mixture.expect_definition_on(at::kCPU);
    hwy::SetSupportedTargetsForTest(0);
    if (trial < 9) mixture.expect_definition_on(kMockGpu);
    const ops::PlainScope plain;
    mixture.expect_definition(mixture.results(at::kDouble), 1e-12);
  }
}

TEST(ExpertOperators, TakeEmptyAndThinShapes) {
  for (const auto& [tokens, active, experts, dim, ffn] : std::vector<std::array<int64_t, 5>>{
           {0, 2, 3, 8, 8}, {5, 2, 0, 8, 8}, {0, 2, 0, 8, 8}, {5, 2, 1, 8, 8}, {5, 2, 3, 8, 0}, {9, 1, 3, 1, 1}}) {
    const Mixture mixture(tokens, active, experts, dim, ffn, 3);
    mixture.expect_definition_on(at::kCPU);
    mixture.expect_definition_on(kMockGpu);
  }
}

TEST(ExpertOperators, SortStablyAndLeaveZerosBehindTheLastExpert) {
  for (const at::Device device : {at::Device(at::kCPU), kMockGpu}) {
    const at::Tensor input = at::arange(1., 4.).view({3, 1}).to(device);
    const at::Tensor choices = at::tensor({2, 0, -1, 2, 0, 2}, at::kLong).view({3, 2}).to(device);
    const auto [rows, counts, places] = ops::sort_by_expert(input, choices, 4);
    EXPECT_TRUE(rows.cpu().flatten().equal(at::tensor({1.F, 3.F, 1.F, 2.F, 3.F, 0.F})));
    EXPECT_TRUE(counts.cpu().equal(at::tensor({2, 0, 3, 0}, at::kLong)));
    EXPECT_TRUE(places.cpu().flatten().equal(at::tensor({2, 0, -1, 3, 1, 4}, at::kLong)));
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const at::Tensor ones = at::ones({4, 8, 8}, input.options().dtype(dtype));
      const at::Tensor product = ops::grouped_linear(ones[0], ones, counts).cpu();
      EXPECT_TRUE(product.slice(0, 0, 5).eq(8).all().item<bool>() && product.slice(0, 5).eq(0).all().item<bool>());
    }
  }
}

TEST(ExpertOperators, GiveTheSameBitsOnAnyNumberOfThreads) {
  const Mixture mixture(300, 2, 4, 96, 330, 5);
  const int before = at::get_num_threads();
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    at::set_num_threads(1);
    const Tensors alone = mixture.results(dtype);
    mixture.expect_definition(alone, dtype == at::kFloat ? 3e-6 : 3e-2);
    at::set_num_threads(3);
    const Tensors together = mixture.results(dtype);
    for (size_t i = 0; i < alone.size(); ++i) EXPECT_TRUE(alone[i].equal(together[i])) << i;
  }
  at::set_num_threads(before);
}

TEST(ExpertOperators, AddToTheWeightsGradientsInTheWeightPass) {
  const Mixture mixture(40, 2, 5, 16, 24, 6);
  const Tensors x = mixture.leaves(at::kFloat);
  const Tensors inputs(x.begin(), x.begin() + 3);
  const Tensors expected = mixture.results(at::kDouble, Mixture::by_definition);
  for (const int round : {1, 2}) {
    const at::Tensor total = x[3].grad();
    auto [of_inputs, rest] =
        backward_inputs({Mixture::by_operators(x, mixture.choices)}, {mixture.grad(at::kFloat)}, inputs);
    mixture.expect_definition(of_inputs, 3e-6);
    EXPECT_TRUE(round == 1 ? !x[3].grad().defined() : close(total, expected[3]));
    backward_weights(std::move(rest));
    for (size_t i = 3; i < x.size(); ++i) EXPECT_TRUE(close(x[i].grad(), round * expected[i]));
    EXPECT_TRUE(round == 1 || total.is_same(x[3].grad()));
  }
}

TEST(ExpertOperators, KeepNeitherTheSortedRowsNorTheActivationOnTheCpu) {
  constexpr int64_t kRows = 2048;
  constexpr int64_t kWidth = 64;
  const Mixture mixture(kRows / 2, 2, 4, kWidth, kWidth, 7);
  const Tensors x = mixture.leaves(at::kFloat);
  const auto peak_of = [&](int calls) {
    return peak_bytes([&] {
      Tensors outputs;
      for (int i = 0; i < calls; ++i) outputs.push_back(Mixture::by_operators(x, mixture.choices).sum());
    });
  };
  // The gate and up projections, the experts' outputs, and a few indices for each row.
  EXPECT_LE(peak_of(2) - peak_of(1), kRows * ((3 * kWidth * 4) + 24));
}

TEST(ExpertOperators, AreNotMultipliedAgainFromATape) {
  const Mixture mixture(20, 2, 4, 16, 16, 8);
  const Tensors x = mixture.leaves(at::device(kMockGpu).dtype(at::kBFloat16));
  const at::Tensor choices = mixture.choices.to(kMockGpu);
  ops::detail::Tape tape;
  Tensors outputs;
  tape.record([&] { outputs.push_back(Mixture::by_operators(x, choices)); });
  mock::take_timeline(0);
  tape.replay([&] { outputs.push_back(Mixture::by_operators(x, choices)); });
  EXPECT_EQ(std::ranges::count(mock::take_timeline(0).launches, "aten::_grouped_mm", &mock::Launch::name), 0);
  EXPECT_TRUE(outputs[0].cpu().equal(outputs[1].cpu()));
}

TEST(ExpertOperators, MakeTheHostWaitOnlyWithoutTheGroupedKernelAndThenOnce) {
  const Mixture mixture(20, 2, 6, 16, 12, 9);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat}) {
    const Tensors x = mixture.leaves(at::device(kMockGpu).dtype(dtype));
    const at::Tensor choices = mixture.choices.to(kMockGpu);
    mock::take_timeline(0);
    Mixture::by_operators(x, choices).backward(x[2].detach());
    const mock::Timeline timeline = mock::take_timeline(0);
    EXPECT_EQ(timeline.host_waits.size(), dtype == at::kFloat ? 1 : 0);
    EXPECT_EQ(std::ranges::count(timeline.launches, "aten::_grouped_mm", &mock::Launch::name),
              dtype == at::kFloat ? 0 : 9);

    const at::Tensor on_host = at::tensor({3, 0, 1, 9, 0, 7}, at::kLong);
    const at::Tensor product = ops::grouped_linear(x[0], x[3], on_host);
    product.backward(product.detach());
    EXPECT_TRUE(mock::take_timeline(0).host_waits.empty());
    EXPECT_TRUE(close(product.cpu(), ops::grouped_linear(x[0].cpu(), x[3].cpu(), on_host), 1e-2));
  }
}

TEST(ExpertOperators, RefuseArgumentsThatDoNotFit) {
  const at::Tensor rows = at::ones({4, 3});
  const at::Tensor weight = at::ones({2, 5, 3});
  const auto longs = [](const std::vector<int64_t>& values) { return at::tensor(values); };
  const auto refuses = [](const char* text, const std::function<void()>& call) {
    EXPECT_THAT(call, ThrowsMessage<UsageError>(HasSubstr(text)));
  };
  refuses("at most its 4 rows, but are [3, 2]", [&] { ops::grouped_linear(rows, weight, longs({3, 2})); });
  refuses("0 or more", [&] { ops::grouped_linear(rows, weight, longs({-1, 2})); });
  refuses("shape [3, 5, 3]", [&] { ops::grouped_linear(rows, weight, longs({1, 1, 1})); });
  refuses("must be Long", [&] { ops::grouped_linear(rows, weight, at::ones({2})); });
  const at::Tensor indices = longs({0, 1, 2, 1}).view({4, 1});
  refuses("from 0 to 1, or -1 for none, but one is 2", [&] { ops::sort_by_expert(rows, indices, 2); });
  refuses("row 1 is at two", [&] { ops::combine_experts(rows, indices, at::ones({4, 1})); });
  refuses("from 0 to 3", [&] { ops::combine_experts(rows, indices + 2, at::ones({4, 1})); });
}

}  // namespace
}  // namespace braid::test
