#pragma once

// Kernels that take one row of `size` elements. Like all kernels of this folder, they run on the calling thread, with
// the best instructions that the processor has, and know nothing of tensors.

#include "kernels/arguments.h"
#include "kernels/cpu/elements.h"

#include <cstdint>

namespace braid::ops::cpu {

/// Copies a row from one dtype to the other, or within one.
void convert(Source input, Target output, int64_t size);

void rms_norm(const float* input, const float* weight, float eps, float* output, int64_t size);

/// Writes `grad_input` and adds to `grad_weight`. Either may be null.
void rms_norm_backward(const float* grad, const float* input, const float* weight, float eps, float* grad_input,
                       float* grad_weight, int64_t size);

/// `bias` may be null.
void layer_norm(const float* input, const float* weight, const float* bias, float eps, float* output, int64_t size);

/// Writes `grad_input` and adds to `grad_weight`. Either may be null.
void layer_norm_backward(const float* grad, const float* input, const float* weight, float eps, float* grad_input,
                         float* grad_weight, int64_t size);

void gelu_tanh(const float* input, float* output, int64_t size);
void gelu_tanh_backward(const float* grad, const float* input, float* grad_input, int64_t size);

/// Writes the sum of `rows` rows, which lie `stride` apart. The order of the terms depends on `rows` alone.
void sum_rows(const float* input, int64_t rows, int64_t stride, float* output, int64_t size);

/// Adds `scale * input` to `total`.
void add_scaled(const float* input, float scale, float* total, int64_t size);
double dot(const float* first, const float* second, int64_t size);

/// `gate_up` and its gradient have 2 * `size` elements.
void gated(Gate gate, const float* gate_up, float* output, int64_t size);
void gated_backward(Gate gate, const float* grad, const float* gate_up, float* grad_gate_up, int64_t size);

/// Rotates the first `rotated` elements of one head by its position's row of the RoPE table: forwards if `direction`
/// is 1, and back if it is -1.
void rope(const float* input, const float* table, int64_t rotated, float direction, float* output, int64_t size);

/// Turns each logit x into `cap * tanh(x / cap)`.
void apply_soft_cap(float* logits, float cap, int64_t size);

/// What softmax needs to know of a row: its element i is exp(x[i] - max) / sum.
struct Normaliser {
  float max;
  float sum;
};
Normaliser normaliser(const float* logits, int64_t size);
/// With a positive `cap`, the logits are results of `apply_soft_cap`, and each output is multiplied by the cap's slope.
void scaled_softmax(const float* logits, Normaliser normaliser, float scale, float cap, float* output, int64_t size);

void adamw(float* param, const float* grad, float* exp_avg, float* exp_avg_sq, AdamWFactors factors, int64_t size);

double sum_of_squares(const float* input, int64_t size);

}  // namespace braid::ops::cpu
