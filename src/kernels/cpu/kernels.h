#pragma once

// Float32 kernels that run on the calling thread, with the best instructions that the processor has. They know nothing
// of tensors. Not part of the public interface.

#include "kernels/arguments.h"

#include <cstdint>

namespace braid::ops::cpu {

/// Keeps the kernels to the instructions that ATEN_CPU_CAPABILITY allows LibTorch's: `avx2`, `default` or all.
void limit_instructions();

/// The instructions that they then use, such as "AVX2".
const char* target_name();

// Each of these takes one row of `size` elements.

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

/// A matrix that a product reads. One of its strides is 1.
struct Factor {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;

  const float* at(int64_t row, int64_t column = 0) const { return data + row * row_stride + column * column_stride; }
  Factor from(int64_t row, int64_t column) const { return {at(row, column), row_stride, column_stride}; }
  Factor transposed() const { return {data, column_stride, row_stride}; }
};

/// `output` [rows, columns] = `left` [rows, depth] times `right` [depth, columns], plus `addend`. No side is 0.
struct Product {
  int64_t rows, columns, depth;
  Factor left, right;
  Factor addend;  ///< All zeros for none. Its rows are contiguous, and it may be the output.
  float* output;
  int64_t output_stride;

  Product part(int64_t top, int64_t first, int64_t height, int64_t width) const {
    return {height,
            width,
            depth,
            left.from(top, 0),
            right.from(0, first),
            addend.from(top, first),
            output + top * output_stride + first,
            output_stride};
  }
};
void product(const Product& whole);

/// Whether `product` is faster than LibTorch's. It is on AMD's processors, for which MKL is not tuned. The answer
/// follows from the kind of processor and never from a timing, so every run and rank gets the same numbers.
bool product_beats_blas();

/// Whether the processor multiplies bfloat16 itself. Without that, float32 is many times faster.
bool has_bfloat16_products();

/// Some heads of one sequence. A head's elements at one position are contiguous.
template <typename T>
struct Heads {
  T* data;
  int64_t position_stride;
  int64_t head_stride;

  T* at(int64_t position, int64_t head = 0) const { return data + position * position_stride + head * head_stride; }
};

/// Causal attention of `heads` query heads over the one key and value head that they share, within one segment of
/// a row. Every pointer is to the segment's first position.
struct Attention {
  int64_t length;
  int64_t row_length;
  int64_t head_dim;
  int64_t heads;
  const float* rope_table;  ///< [length, rotated], or null.
  int64_t rotated;          ///< How many leading elements of a head RoPE rotates.
  Heads<const float> query, key, value;
  int64_t window;    ///< How many positions a query sees at most, its own included.
  float scale;       ///< The factor of the scores.
  float soft_cap;    ///< The bound of the scaled scores, or 0 for none.
  const bool* kept;  ///< [heads, row_length, row_length]: the weights that dropout keeps. Null for no dropout.
  float kept_scale;  ///< The factor of the kept weights.
};

struct AttentionGradients {
  Heads<const float> output;
  Heads<float> query, key, value;  ///< Null where not wanted.
};

/// `normalisers` [heads, row_length] carries the softmax from the forward pass to the backward pass.
void attention(const Attention& problem, const Heads<float>& output, Normaliser* normalisers);

/// The key's and the value's gradients are sums with one term for each query head, added in order. A caller that passes
/// one head at a time, and adds the results in order, gets the same bits.
void attention_backward(const Attention& problem, const Heads<const float>& output, const Normaliser* normalisers,
                        const AttentionGradients& grads);

}  // namespace braid::ops::cpu
