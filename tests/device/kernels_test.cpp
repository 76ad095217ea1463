// The GPU's kernels against their plain forms in float64, at seeded random shapes and strides. On the mock, the
// kernels' source runs on the CPU, which also refuses any access that is out of bounds, misaligned or a race.

#include <braid/ops/adamw.h>
#include <braid/ops/experts.h>
#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include "gpu/copy.h"
#include "tests/device/devices.h"
#include "tests/helpers/parity.h"

#include <ATen/ceil_div.h>
#include <torch/torch.h>

#include <random>

namespace braid::test {
namespace {

using Operator = std::function<Tensors(const Tensors&)>;

/// Seeded choices of sizes, and of tensors that lie in memory in different ways.
class Dice {
 public:
  int64_t below(int64_t count) { return static_cast<int64_t>(generator_() % count); }
  bool coin() { return below(2) == 0; }
  at::ScalarType dtype() { return coin() ? at::kFloat : at::kBFloat16; }
  /// From less than a pack to more than a team's lanes take at once, and as often whole packs as not.
  int64_t width() {
    const int64_t width = 3 + below(std::array{12, 300, 5000}.at(below(3)));
    return coin() ? width : 8 * at::ceil_div<int64_t>(width, 8);
  }
  /// Values that bfloat16 holds exactly.
  at::Tensor values(at::IntArrayRef shape) { return random(shape, generator_()).to(at::kBFloat16).to(at::kDouble); }

  /// A copy on `device`: contiguous, with gaps between its rows, misaligned, or with its first dimensions swapped.
  at::Tensor placed(const at::Tensor& values, at::ScalarType dtype, at::Device device) {
    const int64_t way = below(4);
    const int64_t before = way == 1 ? 8 : way == 2 ? 1 : 0;
    const bool swaps = way == 3 && values.dim() > 1;
    const at::Tensor frame = at::pad(swaps ? values.transpose(0, 1) : values, {before, 0}, "constant", NAN);
    const at::Tensor inside = frame.to(dtype).contiguous().to(device).narrow(-1, before, frame.size(-1) - before);
    return swaps ? inside.transpose(0, 1) : inside;
  }

 private:
  std::mt19937 generator_{1};
};

/// The outputs, and then the inputs' gradients.
Tensors differentiate(const Operator& op, Tensors inputs) {
  for (at::Tensor& input : inputs) input = input.detach().requires_grad_();
  Tensors results = op(inputs);
  Tensors grads;
  for (const at::Tensor& output : results)
    grads.push_back(random(output.sizes(), grads.size()).to(at::kBFloat16).to(output.options()));
  std::ranges::copy(torch::autograd::grad(results, inputs, grads), std::back_inserter(results));
  return results;
}

class DeviceKernels : public Device {
 protected:
  /// Calls `trial` that many times. No kernel may have been replaced by a fallback.
  void try_often(int count, const std::function<void()>& trial) {
    on_devices(1, [&](const Group& world) {
      device_ = world.device();
      ASSERT_THAT(ops::check_gpu_kernels(device_), ::testing::IsEmpty());
      for (int i = 0; i < count && !HasFailure(); ++i) trial();
    });
  }

  void expect_plain(const Operator& op, const Tensors& values, at::ScalarType dtype) {
    Tensors inputs;
    for (const at::Tensor& value : values) inputs.push_back(dice_.placed(value, dtype, device_));
    const Tensors actual = differentiate(op, inputs);
    const Tensors expected = differentiate(op, values);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(close(actual[i].cpu(), expected[i], dtype == at::kFloat ? 1e-5 : 1.5e-2))
          << "result " << i << " in " << dtype << " from " << inputs[0].sizes() << " with strides "
          << inputs[0].strides();
    }
  }

  at::Tensor on_device(const at::Tensor& values, at::ScalarType dtype) { return dice_.placed(values, dtype, device_); }

  static at::Tensor table(int64_t length, int64_t rotary_dim, const at::Tensor& like) {
    return ops::RopeTable(ops::rope_frequencies(rotary_dim, 100)).rows(length, like.device());
  }

  Dice dice_;
  at::Device device_ = at::kCPU;
};

TEST_F(DeviceKernels, RmsNormWithEachAddition) {
  try_often(24, [&] {
    const int64_t width = dice_.width();
    const std::vector shape{1 + dice_.below(width > 300 ? 3 : 20), 2 + dice_.below(3), width};
    const auto offset = static_cast<double>(dice_.below(2));
    const double scale = dice_.coin() ? 1 : 0.25;
    const auto norms = [&](const Tensors& x) {
      const auto [sum, of_sum] = ops::add_rms_norm(x[0], x[1], x[2], 0.01, offset, scale);
      const auto [same, of_same] = ops::add_rms_norm(x[1], {}, x[2], 0.01, offset);
      return Tensors{sum, of_sum, same, of_same, ops::rms_norm(x[0], x[2], 0.01, offset, x[1])};
    };
    expect_plain(norms, {dice_.values(shape), dice_.values(shape), dice_.values({width})}, dice_.dtype());
  });
}

TEST_F(DeviceKernels, RopeOverAllOrPartOfAHead) {
  try_often(30, [&] {
    const int64_t rotated = (dice_.coin() ? 2 : 16) * (1 + dice_.below(8));
    const int64_t length = 1 + dice_.below(9);
    const at::Tensor heads = dice_.values(
        {1 + dice_.below(3), length, 1 + dice_.below(40), rotated + std::array{0, 0, 8, 3}.at(dice_.below(4))});
    expect_plain([&](const Tensors& x) { return Tensors{ops::rope(x[0], table(length, rotated, x[0]))}; }, {heads},
                 dice_.dtype());
  });
}

TEST_F(DeviceKernels, GatedActivationsAlsoFarFromZero) {
  try_often(24, [&] {
    const at::Tensor gate_up = (dice_.coin() ? 1 : 64) * dice_.values({1 + dice_.below(4), 3, 2 * dice_.width()});
    expect_plain([](const Tensors& x) { return Tensors{ops::swiglu(x[0]), ops::geglu(x[0])}; }, {gate_up},
                 dice_.dtype());
  });
}

TEST_F(DeviceKernels, SortingAndCombiningWithUnusedChoices) {
  try_often(16, [&] {
    const int64_t tokens = 2 + dice_.below(6);
    const int64_t width = dice_.width();
    const int64_t experts = 1 + dice_.below(5);
    const at::Tensor choices = ((dice_.values({tokens, 3}).abs() * 1e4).to(at::kLong) % (experts + 1)) - 1;
    const auto there_and_back = [&](const Tensors& x) {
      const ops::SortedTokens sorted = ops::sort_by_expert(x[0], choices.to(x[0].device()), experts);
      return Tensors{sorted.rows, ops::combine_experts(sorted.rows, sorted.places, x[1], x[2])};
    };
    expect_plain(there_and_back,
                 {dice_.values({tokens, width}), dice_.values({tokens, 3}), dice_.values({tokens, width})},
                 dice_.dtype());
  });
}

TEST_F(DeviceKernels, GroupedProductsWithEmptyGroupsAndRowsInNoGroup) {
  try_often(16, [&] {
    const auto side = [&] { return (dice_.coin() ? 8 : 3) * (1 + dice_.below(9)); };
    const at::Tensor counts = at::tensor({dice_.below(2), 1 + dice_.below(150), int64_t{0}, dice_.below(9)});
    const int64_t rows = counts.sum().item<int64_t>() + dice_.below(3);
    const int64_t depth = side();
    const bool stay_on_host = dice_.coin();
    const auto product = [&](const Tensors& x) {
      return Tensors{ops::grouped_linear(x[0], {x[1], x[2]}, stay_on_host ? counts : counts.to(x[0].device()))};
    };
    expect_plain(product,
                 {dice_.values({rows, depth}), dice_.values({4, side(), depth}), dice_.values({4, side(), depth})},
                 dice_.dtype());
  });
}

TEST_F(DeviceKernels, CrossEntropyWithACapIgnoredTargetsAndMaskedClasses) {
  try_often(24, [&] {
    const int64_t classes = dice_.width();
    const int64_t rows = 4 + dice_.below(20);
    const double cap = dice_.coin() ? 0 : 2;
    const at::Tensor numbers = at::arange(rows);
    const at::Tensor targets =
        (classes - 1 - (numbers * 7919 % (classes - 1))).masked_fill(numbers == 2, ops::kIgnoreIndex);
    const at::Tensor logits = (dice_.coin() ? 1 : 16) * dice_.values({rows, classes});
    logits.select(1, 0).fill_(-INFINITY);
    const auto losses = [&](const Tensors& x) {
      const at::Tensor own = targets.to(x[0].device());
      return Tensors{ops::cross_entropy(x[0], own), ops::linear_cross_entropy(x[1], x[2], own, {}, cap)};
    };
    expect_plain(losses, {logits, dice_.values({rows, 8}), dice_.values({classes, 8}) / 4}, dice_.dtype());
  });
}

TEST_F(DeviceKernels, AttentionWithWindowsAndSegments) {
  try_often(24, [&] {
    const int64_t length = 3 + dice_.below(150);
    const int64_t kv_heads = 1 + dice_.below(2);
    const int64_t heads = kv_heads * (1 + dice_.below(3));
    const int64_t head_dim = std::array{8, 64, 80, 256}.at(dice_.below(4));
    ops::AttentionOptions options{.window = dice_.coin() ? 0 : 2 + dice_.below(length)};
    // Segments that come back in a row are not one run of positions each.
    if (dice_.coin())
      options.segments = (dice_.values({2, length}) > 1.2).cumsum(1) % (dice_.below(4) == 0 ? 2 : length);
    const int64_t rotated = std::array<int64_t, 3>{0, head_dim / 2, head_dim}.at(dice_.below(3));
    const auto attend = [&](const Tensors& x) {
      options.rope_table = rotated > 0 ? table(length, rotated, x[0]) : at::Tensor();
      return Tensors{ops::packed_attention(x[0], heads, kv_heads, options)};
    };
    expect_plain(attend, {dice_.values({2, length, (heads + (2 * kv_heads)) * head_dim})}, at::kBFloat16);
  });
}

TEST_F(DeviceKernels, AttentionWithMoreKeysThanQueriesAndValuesOfTheirOwnWidth) {
  try_often(12, [&] {
    const int64_t queries = 2 + dice_.below(40);
    const int64_t keys = queries + dice_.below(60);
    const int64_t head_dim = dice_.coin() ? 192 : 16;
    const int64_t value_dim = dice_.coin() ? 128 : 16;
    ops::AttentionOptions options{.query_offset = keys - queries, .window = dice_.coin() ? 0 : 2 + dice_.below(keys)};
    if (dice_.coin()) options.segments = (dice_.values({2, keys}) > 1.2).cumsum(1);
    const auto attend = [&](const Tensors& x) {
      options.rope_table = table(keys, 8, x[0]);
      return Tensors{ops::attention(x[0], x[1], x[2], options)};
    };
    expect_plain(attend,
                 {dice_.values({2, queries, 4, head_dim}), dice_.values({2, keys, 2, head_dim}),
                  dice_.values({2, keys, 2, value_dim})},
                 at::kBFloat16);
  });
}

TEST_F(DeviceKernels, NanReachesEveryResult) {
  try_often(1, [&] {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const at::Tensor values = dice_.values({1, 4, 1, 4096});
      values[0][3][0][1777] = NAN;
      const at::Tensor x = values.to(device_, dtype);
      for (const at::Tensor& result :
           {ops::swiglu(x), ops::rms_norm(x, x[0][0][0], 1e-5), ops::rope(x, table(4, 4096, x)),
            ops::cross_entropy(x, at::zeros({1, 4, 1}, at::kLong).to(device_)),
            ops::sum_of_squares(x.to(at::kFloat))}) {
        EXPECT_TRUE(result.cpu().isnan().any().item<bool>()) << result.sizes();
      }
    }
  });
}

TEST_F(DeviceKernels, CastingAndPackingOfMoreTensorsThanALaunchTakes) {
  try_often(1, [&] {
    Tensors to;
    Tensors from;
    for (int i = 0; i < 150; ++i) {
      const at::Tensor values = dice_.values({1 + dice_.below(3), i % 50 == 0 ? 20000 : dice_.width()}) / 3;
      from.push_back(on_device(values, i % 7 == 0 ? at::kDouble : dice_.dtype()));
      to.push_back(on_device(at::zeros_like(values), i % 7 == 0 ? at::kDouble : dice_.dtype()));
    }
    gpu::copy_all(to, from);
    for (size_t i = 0; i < to.size(); ++i) EXPECT_TRUE(to[i].cpu().equal(from[i].cpu().to(to[i].dtype()))) << i;
  });
}

TEST_F(DeviceKernels, ClippingAndAdamWOverMoreTensorsThanALaunchTakesGiveTheCpusBits) {
  try_often(1, [&] {
    std::vector<ops::AdamWUpdate> own;
    std::vector<ops::AdamWUpdate> of_cpu;
    Tensors grads;
    at::Tensor squares = at::zeros({}, at::kDouble);
    for (int i = 0; i < 700; ++i) {
      const int64_t size = i % 100 == 0 ? 20000 + i : i % 100 == 1 ? 0 : 1 + dice_.below(70);
      const ops::AdamWStep step{.lr = 0.1, .weight_decay = 0.1 * (i % 2), .step = 1 + (i % 5), .grad_scale = 0.3};
      const auto next = [&] { return (dice_.values({size}) / 3).to(at::kFloat); };
      const ops::AdamWUpdate& x = of_cpu.emplace_back(ops::AdamWUpdate{next(), next(), next(), next().abs(), step});
      own.push_back({on_device(x.param, at::kFloat), on_device(x.grad, at::kFloat), on_device(x.exp_avg, at::kFloat),
                     on_device(x.exp_avg_sq, at::kFloat), step});
      grads.push_back(own.back().grad);
      squares += x.grad.to(at::kDouble).square().sum();
    }
    EXPECT_TRUE(close(ops::sum_of_squares(grads, device_).cpu(), squares, 1e-6));
    ops::adamw(own);
    ops::adamw(of_cpu);
    for (size_t i = 0; i < own.size(); ++i) {
      for (const auto tensor : {&ops::AdamWUpdate::param, &ops::AdamWUpdate::exp_avg, &ops::AdamWUpdate::exp_avg_sq})
        ASSERT_TRUE((own[i].*tensor).cpu().equal(of_cpu[i].*tensor)) << i;
    }
  });
}

}  // namespace
}  // namespace braid::test
