// The trial that each kernel must pass on a GPU before it is used there. A trial calls the public operator, forward and
// backward, and compares the results with those of the plain form on the CPU. Its shapes reach each way in which the
// kernel deals work to threads: rows for part of a warp, rows for several warps, and rows that are not aligned.

#include <braid/error.h>
#include <braid/ops/experts.h>
#include <braid/ops/rope_table.h>

#include "gpu/copy.h"
#include "ops/gpu/kernels.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>

namespace braid::ops {
namespace detail {
namespace {

using Values = std::vector<at::Tensor>;
using Operator = std::function<Values(const Values& inputs)>;

constexpr std::array kDtypes{at::kFloat, at::kBFloat16};
constexpr std::array<int64_t, 3> kWidths{48, 37, 4112};

/// The outputs, and then the inputs' gradients.
Values differentiate(const Operator& op, const std::vector<std::vector<int64_t>>& shapes, at::TensorOptions options) {
  Values inputs;
  for (const auto& shape : shapes)
    inputs.push_back(gpu::trial_values(shape, inputs.size()).to(options).requires_grad_());
  Values results = op(inputs);
  Values grads;
  for (const at::Tensor& output : results)
    grads.push_back(gpu::trial_values(output.sizes(), 100 + grads.size()).to(output.options()));
  const Values of_inputs = braid::detail::run_grad(braid::detail::gradient_edges(results), grads,
                                                   braid::detail::gradient_edges(inputs), /*keep_graph=*/false);
  results.insert(results.end(), of_inputs.begin(), of_inputs.end());
  return results;
}

void expect_plain(at::Device device, at::ScalarType dtype, const std::vector<std::vector<int64_t>>& shapes,
                  const Operator& op, double float_tolerance = 1e-4) {
  constexpr double kBfloat16Tolerance = 0.03;
  const Values found = differentiate(op, shapes, at::dtype(dtype).device(device));
  const PlainScope plain;
  const Values expected = differentiate(op, shapes, at::kFloat);
  for (size_t i = 0; i < found.size(); ++i) {
    const size_t outputs = found.size() - shapes.size();
    gpu::expect_close(i < outputs ? "an output" : "a gradient", found[i], expected[i],
                      dtype == at::kFloat ? float_tolerance : kBfloat16Tolerance);
  }
}

at::Tensor trial_table(const at::Tensor& heads, int64_t rotary_dim) {
  return RopeTable(rope_frequencies(rotary_dim, 100)).rows(heads.size(1), heads.device());
}

void try_wide_products(at::Device device) {
  const at::Tensor left = gpu::trial_values({72, 80}, 0).narrow(1, 8, 40).t();
  const at::Tensor right = gpu::trial_values({72, 56}, 1);
  const auto on_gpu = [&](const at::Tensor& factor) { return factor.to(device, at::kBFloat16); };
  const at::Tensor total = at::empty({40, 56}, at::dtype(at::kFloat).device(device));
  for (const at::Tensor& addend : {at::Tensor(), total})
    GpuKernels().multiply(total, on_gpu(left), on_gpu(right), addend);
  gpu::expect_close("a sum of two products", total, 2 * left.mm(right), 1e-4);
}

void try_norm(at::Device device) {
  for (const at::ScalarType dtype : kDtypes) {
    for (const int64_t width : kWidths) {
      const int64_t rows = width > 1024 ? 3 : 35;
      expect_plain(device, dtype, {{rows, 2, width}, {rows, 2, width}, {width}}, [](const Values& x) {
        const auto [sum, normalised] = add_rms_norm(x[0], x[1], x[2], 1e-5, 0, 0.5);
        return Values{sum, normalised, rms_norm(x[0].transpose(0, 1), x[2], 1e-5, 1, x[1].transpose(0, 1))};
      });
    }
  }
}

void try_rope(at::Device device) {
  for (const at::ScalarType dtype : kDtypes) {
    for (const int64_t head_dim : {14, 48, 128}) {
      expect_plain(device, dtype, {{2, 5, 12, head_dim}}, [](const Values& x) {
        const at::Tensor heads = x[0].narrow(2, 1, 10);
        return Values{rope(heads, trial_table(heads, heads.size(3) == 48 ? 32 : heads.size(3)))};
      });
    }
  }
}

void try_gated(at::Device device) {
  for (const at::ScalarType dtype : kDtypes) {
    for (const int64_t width : kWidths)
      expect_plain(device, dtype, {{5, 2 * width}}, [](const Values& x) { return Values{swiglu(x[0]), geglu(x[0])}; });
  }
}

void try_indexed_rows(at::Device device) {
  const at::Tensor choices = at::tensor({2, 0, -1, 2, 0, 3, -1, -1, 3, 2}, at::kLong).view({5, 2});
  for (const at::ScalarType dtype : kDtypes) {
    for (const int64_t width : kWidths) {
      expect_plain(device, dtype, {{5, width}, {5, 2}, {5, width}}, [&](const Values& x) {
        const SortedTokens sorted = sort_by_expert(x[0], choices.to(x[0].device()), 4);
        return Values{sorted.rows, combine_experts(sorted.rows, sorted.places, x[1], x[2])};
      });
    }
  }
}

/// With empty groups, groups of odd sizes, rows behind the last group, and widths that need padding.
void try_grouped_products(at::Device device) {
  const at::Tensor counts = at::tensor({0, 131, 0, 1, 18}, at::kLong);
  for (const int64_t depth : {64, 21}) {
    expect_plain(device, at::kBFloat16, {{157, depth}, {5, 48, depth}, {5, depth, depth}},
                 [&](const Values& x) { return Values{grouped_linear(x[0], {x[1], x[2]}, counts.to(x[0].device()))}; });
  }
}

void try_softmax(at::Device device) {
  constexpr int64_t kRows = 6;
  // The program may allow TF32 in the products around the kernel.
  constexpr double kTolerance = 5e-3;
  for (const at::ScalarType dtype : kDtypes) {
    for (const int64_t classes : kWidths) {
      const at::Tensor targets =
          at::tensor({int64_t{0}, classes - 1, kIgnoreIndex, int64_t{9}, classes / 2, int64_t{9}});
      const auto losses = [&](const Values& x) {
        const at::Tensor own = targets.to(x[0].device());
        return Values{linear_cross_entropy(x[0] / 4, x[1], own), linear_cross_entropy(x[0] / 4, x[1], own, {}, 2),
                      softmax_terms(x[2], own)};
      };
      expect_plain(device, dtype, {{kRows, 8}, {classes, 8}, {kRows, classes}}, losses, kTolerance);
    }
  }
}

void try_adamw(at::Device device) {
  const auto take_step = [](at::Device where) {
    std::vector<AdamWUpdate> updates;
    Values results;
    Values grads;
    // The second tensor is not aligned.
    for (const auto& [first, size] : {std::pair(0, 8203), {1, 77}, {0, 4}}) {
      const auto values = [&, first = first, size = size](uint64_t seed) {
        return gpu::trial_values({first + size}, seed).to(where).narrow(0, first, size);
      };
      const AdamWStep step{.lr = 0.1, .weight_decay = 0.1 * first, .step = 3, .grad_scale = 0.5};
      const AdamWUpdate& update =
          updates.emplace_back(AdamWUpdate{values(0), values(1), values(2), values(3).abs_(), step});
      results.insert(results.end(), {update.param, update.exp_avg, update.exp_avg_sq});
      grads.push_back(update.grad);
    }
    adamw(updates);
    results.push_back(sum_of_squares(grads, where));
    return results;
  };
  const Values found = take_step(device);
  const PlainScope plain;
  const Values expected = take_step(at::kCPU);
  for (size_t i = 0; i < found.size(); ++i) gpu::expect_close("a result", found[i], expected[i], 1e-5);
}

constexpr int64_t kTrialLength = 136;
constexpr int64_t kTrialHeadDim = 64;

/// Four query heads on two key heads, packed as a block's projection writes them.
void try_attention(at::Device device, AttentionOptions options) {
  expect_plain(device, at::kBFloat16, {{2, kTrialLength, 8 * kTrialHeadDim}}, [&](const Values& x) {
    options.rope_table = trial_table(x[0], kTrialHeadDim);
    return Values{packed_attention(x[0], 4, 2, options)};
  });
}

void try_flash_attention(at::Device device) {
  try_attention(device, {.scale = 0.1});
  try_attention(device, {.window = 3});
  const at::Tensor positions = at::arange(2 * kTrialLength).view({2, kTrialLength});
  try_attention(device, {.segments = positions.floor_divide(50)});
  // With more keys than queries.
  expect_plain(device, at::kBFloat16, {{1, 5, 2, 32}, {1, 12, 1, 32}, {1, 12, 1, 32}},
               [](const Values& x) { return Values{attention(x[0], x[1], x[2], {.query_offset = 7})}; });
  // With segments too, of which the first has no query, and with narrower values.
  const AttentionOptions options{.query_offset = 7, .segments = at::arange(12).floor_divide(5).unsqueeze(0)};
  expect_plain(device, at::kBFloat16, {{1, 5, 2, 32}, {1, 12, 1, 32}, {1, 12, 1, 16}},
               [&](const Values& x) { return Values{attention(x[0], x[1], x[2], options)}; });
}

bool trial_would_use_cudnn(at::Device device) {
  const at::Tensor heads = at::empty({2, kTrialLength, 8, kTrialHeadDim}, at::dtype(at::kBFloat16).device(device));
  return libtorch_prefers_cudnn({heads.narrow(2, 0, 4), heads.narrow(2, 4, 2), heads.narrow(2, 6, 2)});
}

void try_cudnn_attention(at::Device device) {
  if (!trial_would_use_cudnn(device)) throw Error("LibTorch does not choose it for the check's shapes");
  try_attention(device, {.scale = 0.1});
}

}  // namespace

GpuChecks& gpu_checks() {
  using enum gpu::Check::Author;
  static GpuChecks checks{.wide_products = {"cuBLAS's product with a float32 result", LibTorch, try_wide_products},
                          .norm = {"braid's kernel for RMSNorm", Braid, try_norm},
                          .rope = {"braid's kernel for RoPE", Braid, try_rope},
                          .gated = {"braid's kernel for SwiGLU and GeGLU", Braid, try_gated},
                          .softmax = {"braid's kernel for cross-entropy", Braid, try_softmax},
                          .adamw = {"braid's kernel for clipping and AdamW", Braid, try_adamw},
                          .flash_attention = {"FlashAttention", LibTorch, try_flash_attention},
                          .cudnn_attention = {"cuDNN's attention", LibTorch, try_cudnn_attention},
                          .grouped_products = {"LibTorch's grouped product", LibTorch, try_grouped_products},
                          .indexed_rows = {"braid's kernel for routing tokens", Braid, try_indexed_rows}};
  return checks;
}

}  // namespace detail

std::vector<std::string> check_gpu_kernels(at::Device device) {
  if (device.is_cpu() || !device.has_index())
    throw UsageError("check_gpu_kernels needs one GPU, such as cuda:0, but got {}", device.str());
  auto& [wide_products, norm, rope, gated, softmax, adamw, flash, cudnn, grouped, indexed_rows] = detail::gpu_checks();
  std::vector<gpu::Check*> checks{&gpu::copy_check(), &wide_products, &norm, &rope, &gated, &softmax, &adamw, &flash};
  if (detail::trial_would_use_cudnn(device)) checks.push_back(&cudnn);
  checks.push_back(&indexed_rows);
  if (detail::has_grouped_kernel(device, at::kBFloat16, 1)) checks.push_back(&grouped);
  std::vector<std::string> problems;
  for (gpu::Check* check : checks) {
    std::string problem = check->problem(device);
    if (!problem.empty() && std::ranges::count(problems, problem) == 0) problems.push_back(std::move(problem));
  }
  return problems;
}

}  // namespace braid::ops
