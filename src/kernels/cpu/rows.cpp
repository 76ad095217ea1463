#include "kernels/cpu/rows.h"

#include "kernels/cpu/targets.h"

#include <algorithm>
#include <cmath>
#include <numbers>

// clang-format off
#define HWY_TARGET_INCLUDE "kernels/cpu/rows.cpp"
#include <hwy/foreach_target.h>
#include "kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {
namespace {

/// Sums the vectors that `add(slice, partial_sum)` accumulates: in float32 within a block, and in float64 across
/// blocks.
template <typename Add>
HWY_INLINE double sum_slices(int64_t size, const Add& add) {
  constexpr int64_t kBlock = 64 * kLanes;
  double total = 0;
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    Vec sum = splat(0);
    for_slices(std::min(kBlock, size - begin),
               [&](Slice at) BRAID_SIMD { sum = add(Slice{begin + at.offset, at.count}, sum); });
    total += sum_lanes(sum);
  }
  return total;
}

void convert(Source input, Target output, int64_t size) {
  with_type(input, [&](const auto* from)
                       BRAID_SIMD { with_type(output, [&](auto* to) BRAID_SIMD { convert_row(from, to, size); }); });
}

double sum_of_squares(const float* input, int64_t size) {
  return sum_slices(size, [&](Slice at, Vec sum) BRAID_SIMD {
    const Vec x = at.load(input);
    return hn::MulAdd(x, x, sum);
  });
}

double dot(const float* first, const float* second, int64_t size) {
  return sum_slices(size,
                    [&](Slice at, Vec sum) BRAID_SIMD { return hn::MulAdd(at.load(first), at.load(second), sum); });
}

void add_scaled(const float* input, float scale, float* total, int64_t size) {
  for_slices(size,
             [&](Slice at) BRAID_SIMD { at.store(hn::MulAdd(at.load(input), splat(scale), at.load(total)), total); });
}

float inverse_rms(const float* input, float eps, int64_t size) {
  return 1 / std::sqrt(static_cast<float>(sum_of_squares(input, size)) / static_cast<float>(size) + eps);
}

void rms_norm(const float* input, const float* weight, float eps, float* output, int64_t size) {
  const Vec scale = splat(inverse_rms(input, eps, size));
  for_slices(size, [&](Slice at) BRAID_SIMD { at.store(at.load(input) * scale * at.load(weight), output); });
}

void rms_norm_backward(const float* grad, const float* input, const float* weight, float eps, float* grad_input,
                       float* grad_weight, int64_t size) {
  const float inverse = inverse_rms(input, eps, size);
  const Vec scale = splat(inverse);
  if (grad_input != nullptr) {
    const auto overlap = static_cast<float>(sum_slices(size, [&](Slice at, Vec sum) BRAID_SIMD {
      return hn::MulAdd(at.load(grad) * at.load(weight), at.load(input), sum);
    }));
    const Vec along = splat(overlap * inverse * inverse / static_cast<float>(size));
    for_slices(size, [&](Slice at) BRAID_SIMD {
      at.store(hn::NegMulAdd(at.load(input), along, at.load(grad) * at.load(weight)) * scale, grad_input);
    });
  }
  if (grad_weight != nullptr) {
    for_slices(size, [&](Slice at) BRAID_SIMD {
      at.store(hn::MulAdd(at.load(grad), at.load(input) * scale, at.load(grad_weight)), grad_weight);
    });
  }
}

struct Moments {
  float mean;
  float inverse_deviation;
};

Moments moments(const float* input, float eps, int64_t size) {
  const auto count = static_cast<double>(size);
  const auto mean =
      static_cast<float>(sum_slices(size, [&](Slice at, Vec sum) BRAID_SIMD { return sum + at.load(input); }) / count);
  const double squares = sum_slices(size, [&](Slice at, Vec sum) BRAID_SIMD {
    const Vec centred = at.load(input, mean) - splat(mean);
    return hn::MulAdd(centred, centred, sum);
  });
  return {mean, static_cast<float>(1 / std::sqrt(squares / count + eps))};
}

HWY_INLINE Vec standardised(Vec x, Moments row) { return (x - splat(row.mean)) * splat(row.inverse_deviation); }

void layer_norm(const float* input, const float* weight, const float* bias, float eps, float* output, int64_t size) {
  const Moments row = moments(input, eps, size);
  for_slices(size, [&](Slice at) BRAID_SIMD {
    const Vec shift = bias == nullptr ? splat(0) : at.load(bias);
    at.store(hn::MulAdd(standardised(at.load(input), row), at.load(weight), shift), output);
  });
}

void layer_norm_backward(const float* grad, const float* input, const float* weight, float eps, float* grad_input,
                         float* grad_weight, int64_t size) {
  const Moments row = moments(input, eps, size);
  if (grad_input != nullptr) {
    const double total =
        sum_slices(size, [&](Slice at, Vec sum) BRAID_SIMD { return hn::MulAdd(at.load(grad), at.load(weight), sum); });
    const double overlap = sum_slices(size, [&](Slice at, Vec sum) BRAID_SIMD {
      return hn::MulAdd(at.load(grad) * at.load(weight), standardised(at.load(input), row), sum);
    });
    const Vec mean = splat(static_cast<float>(total / static_cast<double>(size)));
    const Vec along = splat(static_cast<float>(overlap / static_cast<double>(size)));
    for_slices(size, [&](Slice at) BRAID_SIMD {
      const Vec centred = hn::MulSub(at.load(grad), at.load(weight), mean);
      at.store(hn::NegMulAdd(standardised(at.load(input), row), along, centred) * splat(row.inverse_deviation),
               grad_input);
    });
  }
  if (grad_weight != nullptr) {
    for_slices(size, [&](Slice at) BRAID_SIMD {
      at.store(hn::MulAdd(at.load(grad), standardised(at.load(input), row), at.load(grad_weight)), grad_weight);
    });
  }
}

// Sums of short runs keep the rounding errors of a long sum small.
void sum_rows(const float* input, int64_t rows, int64_t stride, float* output, int64_t size) {
  constexpr int64_t kRun = 32;
  std::fill_n(output, size, 0.0F);
  for (int64_t top = 0; top < rows; top += kRun) {
    for_slices(size, [&](Slice at) BRAID_SIMD {
      Vec sum = splat(0);
      for (int64_t row = top; row < std::min(rows, top + kRun); ++row) sum += at.load(input + row * stride);
      at.store(at.load(output) + sum, output);
    });
  }
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec decayed = exp2(hn::Abs(x) * splat(-kLog2e));
  return hn::IfThenElse(x < splat(0), decayed, splat(1)) / (splat(1) + decayed);
}

// Since (1 + tanh(u)) / 2 is sigmoid(2u), GELU is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

// Each activation is x * sigmoid(u(x)). These give u and its derivative.
struct Silu {
  static HWY_INLINE Vec inner(Vec x) { return x; }
  static HWY_INLINE Vec inner_slope(Vec /*x*/) { return splat(1); }
};
struct Gelu {
  static HWY_INLINE Vec inner(Vec x) { return x * hn::MulAdd(x * x, splat(kGeluCubic), splat(kGeluLinear)); }
  static HWY_INLINE Vec inner_slope(Vec x) { return hn::MulAdd(x * x, splat(3 * kGeluCubic), splat(kGeluLinear)); }
};

void gelu_tanh(const float* input, float* output, int64_t size) {
  for_slices(size, [&](Slice at) BRAID_SIMD {
    const Vec x = at.load(input);
    at.store(x * sigmoid(Gelu::inner(x)), output);
  });
}

void gelu_tanh_backward(const float* grad, const float* input, float* grad_input, int64_t size) {
  for_slices(size, [&](Slice at) BRAID_SIMD {
    const Vec x = at.load(input);
    const Vec open = sigmoid(Gelu::inner(x));
    at.store(at.load(grad) * open * hn::MulAdd(x * (splat(1) - open), Gelu::inner_slope(x), splat(1)), grad_input);
  });
}

/// The two halves of a row are read side by side, which keeps the processor from seeing that the rows are consecutive.
HWY_INLINE void prefetch_next_row(const float* gate_up, Slice at, int64_t size) {
  for (const int64_t half : {2, 3}) prefetch(gate_up, half * size + at.offset);
}

template <typename Activation>
void gated_by(const float* gate_up, float* output, int64_t size) {
  for_slices(size, [&](Slice at) BRAID_SIMD {
    prefetch_next_row(gate_up, at, size);
    const Vec gate = at.load(gate_up);
    at.store(gate * sigmoid(Activation::inner(gate)) * at.load(gate_up + size), output);
  });
}

template <typename Activation>
void gated_by_backward(const float* grad, const float* gate_up, float* grad_gate_up, int64_t size) {
  for_slices(size, [&](Slice at) BRAID_SIMD {
    prefetch_next_row(gate_up, at, size);
    const Vec gate = at.load(gate_up);
    const Vec open = sigmoid(Activation::inner(gate));
    const Vec passed = at.load(grad) * open;
    const Vec slope = hn::MulAdd(gate * Activation::inner_slope(gate), splat(1) - open, splat(1));
    at.store(passed * at.load(gate_up + size) * slope, grad_gate_up);
    at.store(passed * gate, grad_gate_up + size);
  });
}

void gated(Gate gate, const float* gate_up, float* output, int64_t size) {
  (gate == Gate::Silu ? gated_by<Silu> : gated_by<Gelu>)(gate_up, output, size);
}

void gated_backward(Gate gate, const float* grad, const float* gate_up, float* grad_gate_up, int64_t size) {
  (gate == Gate::Silu ? gated_by_backward<Silu> : gated_by_backward<Gelu>)(grad, gate_up, grad_gate_up, size);
}

void rope(const float* input, const float* table, int64_t rotated, float direction, float* output, int64_t size) {
  rotate(input, table, rotated, direction, 1, output, size);
}

void apply_soft_cap(float* logits, float cap, int64_t size) {
  const SoftCap soft_cap(cap);
  for_slices(size, [&](Slice at) BRAID_SIMD { at.store(soft_cap(at.load(logits)), logits); });
}

Normaliser normaliser(const float* logits, int64_t size) {
  Vec max = splat(kMinusInfinity);
  for_slices(size, [&](Slice at) BRAID_SIMD { max = hn::Max(max, at.load(logits, kMinusInfinity)); });
  max = hn::MaxOfLanes(kTag, max);
  const double sum = sum_slices(size, [&](Slice at, Vec partial) BRAID_SIMD {
    return partial + exp2((at.load(logits, kMinusInfinity) - max) * splat(kLog2e));
  });
  return {hn::GetLane(max), static_cast<float>(sum)};
}

void scaled_softmax(const float* logits, Normaliser normaliser, float scale, float cap, float* output, int64_t size) {
  const Vec max = splat(normaliser.max);
  const Vec factor = splat(scale / normaliser.sum);
  const SoftCap soft_cap(cap);
  for_slices(size, [&](Slice at) BRAID_SIMD {
    const Vec logit = at.load(logits);
    const Vec scaled = exp2((logit - max) * splat(kLog2e)) * factor;
    at.store(cap > 0 ? scaled * soft_cap.slope(logit) : scaled, output);
  });
}

void adamw(float* param, const float* grad, float* exp_avg, float* exp_avg_sq, AdamWFactors factors, int64_t size) {
  for_slices(size, [&](Slice at) BRAID_SIMD {
    const Vec scaled = at.load(grad) * splat(factors.grad_scale);
    const Vec old_mean = at.load(exp_avg);
    const Vec mean = hn::MulAdd(scaled - old_mean, splat(factors.one_minus_beta1), old_mean);
    const Vec square =
        hn::MulAdd(scaled * splat(factors.one_minus_beta2), scaled, at.load(exp_avg_sq) * splat(factors.beta2));
    const Vec deviation = hn::MulAdd(hn::Sqrt(square), splat(factors.deviation_scale), splat(factors.eps));
    at.store(mean, exp_avg);
    at.store(square, exp_avg_sq);
    at.store(hn::NegMulAdd(mean / deviation, splat(factors.step_size), at.load(param) * splat(factors.decay)), param);
  });
}

}  // namespace
}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braid::ops::cpu {

HWY_EXPORT(convert);
void convert(Source input, Target output, int64_t size) { HWY_DYNAMIC_DISPATCH(convert)(input, output, size); }

HWY_EXPORT(rms_norm);
void rms_norm(const float* input, const float* weight, float eps, float* output, int64_t size) {
  HWY_DYNAMIC_DISPATCH(rms_norm)(input, weight, eps, output, size);
}

HWY_EXPORT(rms_norm_backward);
void rms_norm_backward(const float* grad, const float* input, const float* weight, float eps, float* grad_input,
                       float* grad_weight, int64_t size) {
  HWY_DYNAMIC_DISPATCH(rms_norm_backward)(grad, input, weight, eps, grad_input, grad_weight, size);
}

HWY_EXPORT(layer_norm);
void layer_norm(const float* input, const float* weight, const float* bias, float eps, float* output, int64_t size) {
  HWY_DYNAMIC_DISPATCH(layer_norm)(input, weight, bias, eps, output, size);
}

HWY_EXPORT(layer_norm_backward);
void layer_norm_backward(const float* grad, const float* input, const float* weight, float eps, float* grad_input,
                         float* grad_weight, int64_t size) {
  HWY_DYNAMIC_DISPATCH(layer_norm_backward)(grad, input, weight, eps, grad_input, grad_weight, size);
}

HWY_EXPORT(sum_rows);
void sum_rows(const float* input, int64_t rows, int64_t stride, float* output, int64_t size) {
  HWY_DYNAMIC_DISPATCH(sum_rows)(input, rows, stride, output, size);
}

HWY_EXPORT(add_scaled);
void add_scaled(const float* input, float scale, float* total, int64_t size) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(input, scale, total, size);
}

HWY_EXPORT(dot);
double dot(const float* first, const float* second, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(dot)(first, second, size);
}

HWY_EXPORT(gelu_tanh);
void gelu_tanh(const float* input, float* output, int64_t size) {
  HWY_DYNAMIC_DISPATCH(gelu_tanh)(input, output, size);
}

HWY_EXPORT(gelu_tanh_backward);
void gelu_tanh_backward(const float* grad, const float* input, float* grad_input, int64_t size) {
  HWY_DYNAMIC_DISPATCH(gelu_tanh_backward)(grad, input, grad_input, size);
}

HWY_EXPORT(gated);
void gated(Gate gate, const float* gate_up, float* output, int64_t size) {
  HWY_DYNAMIC_DISPATCH(gated)(gate, gate_up, output, size);
}

HWY_EXPORT(gated_backward);
void gated_backward(Gate gate, const float* grad, const float* gate_up, float* grad_gate_up, int64_t size) {
  HWY_DYNAMIC_DISPATCH(gated_backward)(gate, grad, gate_up, grad_gate_up, size);
}

HWY_EXPORT(rope);
void rope(const float* input, const float* table, int64_t rotated, float direction, float* output, int64_t size) {
  HWY_DYNAMIC_DISPATCH(rope)(input, table, rotated, direction, output, size);
}

HWY_EXPORT(apply_soft_cap);
void apply_soft_cap(float* logits, float cap, int64_t size) { HWY_DYNAMIC_DISPATCH(apply_soft_cap)(logits, cap, size); }

HWY_EXPORT(normaliser);
Normaliser normaliser(const float* logits, int64_t size) { return HWY_DYNAMIC_DISPATCH(normaliser)(logits, size); }

HWY_EXPORT(scaled_softmax);
void scaled_softmax(const float* logits, Normaliser normaliser, float scale, float cap, float* output, int64_t size) {
  HWY_DYNAMIC_DISPATCH(scaled_softmax)(logits, normaliser, scale, cap, output, size);
}

HWY_EXPORT(adamw);
void adamw(float* param, const float* grad, float* exp_avg, float* exp_avg_sq, AdamWFactors factors, int64_t size) {
  HWY_DYNAMIC_DISPATCH(adamw)(param, grad, exp_avg, exp_avg_sq, factors, size);
}

HWY_EXPORT(sum_of_squares);
double sum_of_squares(const float* input, int64_t size) { return HWY_DYNAMIC_DISPATCH(sum_of_squares)(input, size); }

}  // namespace braid::ops::cpu
#endif
