// Fast convolutions against LibTorch's in float64.

#include <braid/ops/convolution.h>
#include <braid/ops/ops.h>

#include "kernels/cpu/targets.h"
#include "tests/helpers/parity.h"

#include <hwy/targets.h>

#include <random>

namespace braid::test {
namespace {

struct ConvolutionCase {
  int64_t samples = 7, in = 32, out = 32, height = 6, width = 7, padding = 1, stride = 1, side = 3, groups = 1;
  at::MemoryFormat input_format = at::MemoryFormat::Contiguous;
  at::MemoryFormat weight_format = at::MemoryFormat::Contiguous;

  /// The output and the three gradients. With `penalised`, the gradients are those of the input's gradient's norm.
  Tensors run(at::ScalarType dtype, bool fast, bool penalised = false) const {
    ops::use_fast_convolutions(fast);
    const Tensors leaves = {
        random({samples, in, height, width}, 1).to(dtype).contiguous(input_format).requires_grad_(),
        random({out, in / groups, side, side}, 2).to(dtype).contiguous(weight_format).requires_grad_(),
        random({out}, 3).to(dtype).requires_grad_()};
    const at::Tensor output = at::conv2d(leaves[0], leaves[1], leaves[2], stride, padding, 1, groups);
    at::Tensor loss = (output.square() * random(output.sizes(), 4).to(dtype)).sum();
    if (penalised) loss = torch::autograd::grad({loss}, {leaves[0]}, {}, true, true)[0].square().sum();
    Tensors results = torch::autograd::grad({loss}, leaves);
    results.push_back(output.detach());
    ops::use_fast_convolutions(false);
    return results;
  }

  void expect_fast_and_right(bool penalised = false) const {
    const Tensors fast = run(at::kFloat, true, penalised);
    const Tensors stock = run(at::kFloat, false, penalised);
    const Tensors exact = run(at::kDouble, false, penalised);
    for (size_t i = 0; i < fast.size(); ++i) {
      EXPECT_TRUE(close(fast[i].to(at::kDouble), exact[i], 2e-6)) << i;
      EXPECT_EQ(fast[i].strides(), stock[i].strides()) << i;
    }
    EXPECT_FALSE(fast.back().equal(stock.back())) << "LibTorch's kernel ran";
  }
};

TEST(FastConvolutions, AreRightForAnyShapeAndFormatOnEachTarget) {
  std::mt19937 generator(0);  // NOLINT(bugprone-random-generator-seed)
  const auto between = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(generator);
  };
  const auto format = [&] {
    return between(0, 1) == 0 ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
  };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int trial = 0; trial < 5; ++trial) {
      SCOPED_TRACE(fmt::format("{}, trial {}", hwy::TargetName(target), trial));
      ConvolutionCase one{between(16, 20), between(32, 50), between(32, 70),
                          between(6, 11),  between(6, 11),  between(0, 1)};
      one.input_format = format();
      one.weight_format = format();
      one.expect_fast_and_right();
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(FastConvolutions, HaveSecondDerivatives) { ConvolutionCase().expect_fast_and_right(/*penalised=*/true); }

TEST(FastConvolutions, GiveTheSameBitsOnAnyNumberOfThreads) {
  const int threads = at::get_num_threads();
  const ConvolutionCase one{.samples = 30};
  at::set_num_threads(1);
  const Tensors alone = one.run(at::kFloat, true);
  at::set_num_threads(3);
  const Tensors shared = one.run(at::kFloat, true);
  at::set_num_threads(threads);
  for (const size_t i : {0, 1, 3}) EXPECT_TRUE(alone[i].equal(shared[i])) << i;
}

TEST(FastConvolutions, LeaveEveryOtherConvolutionToLibTorch) {
  const auto expect_stock = [](const ConvolutionCase& one) {
    const Tensors fast = one.run(at::kFloat, true);
    const Tensors stock = one.run(at::kFloat, false);
    for (size_t i = 0; i < fast.size(); ++i) EXPECT_TRUE(fast[i].equal(stock[i])) << i;
  };
  for (const auto& one : std::vector<ConvolutionCase>{{.samples = 0},
                                                      {.samples = 1},
                                                      {.in = 3},
                                                      {.padding = 2},
                                                      {.stride = 2},
                                                      {.side = 1},
                                                      {.in = 64, .groups = 2}})
    expect_stock(one);

  ops::use_fast_convolutions();
  EXPECT_THROW(at::conv2d(at::ones({8, 32, 6, 7}), at::ones({32, 33, 3, 3}), {}, 1, 1), c10::Error);
  EXPECT_THROW(at::conv2d(at::ones({8, 32, 6, 7}), at::ones({32, 32, 3, 3}), at::ones({5}), 1, 1), c10::Error);
  const ops::PlainScope plain;
  expect_stock({});
}

}  // namespace
}  // namespace braid::test
