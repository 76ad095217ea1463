#pragma once

// RMSNorm, with the residual stream's addition before it or after it. A team takes a row, and goes over it twice. The
// second pass finds the row in the cache, so each tensor crosses the memory bus once.

#include "kernels/cuda/team.h"

namespace braid::ops::cuda {

/// The widest row whose weight gradient fits a team's shared memory.
inline constexpr int kWidestNorm = 8192;

/// With x the row of `input`, or that of `sum = input + update_scale * update` if there is an update:
///
///     rstd = 1 / sqrt(mean(x^2) + eps),   output = x * rstd * (weight + weight_offset) + residual
///
/// All tensors but `input` are contiguous. `update` with `sum`, and `residual`, may be null.
struct RmsNorm {
  static constexpr const char* kName = "rms_norm";

  Format format;
  int64_t rows;
  int width;
  const void* input;
  RowStrides input_rows;
  const void* update;
  float update_scale;
  const void* weight;
  float weight_offset;
  float eps;
  const void* residual;
  void* sum;
  void* output;
  float* rstd;

  Grid grid() const { return format.grid(rows, width); }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      team.for_each_item(rows, [&](int64_t row) {
        const int64_t from = input_rows(row);
        const int64_t to = row * width;
        const float squares = team.sum(width, [&](int i) {
          auto x = team.load(input, from + i);
          if (update != nullptr) x = team.store(sum, to + i, multiply_add(team.load(update, to + i), update_scale, x));
          return x * x;
        });
        const float factor = 1 / sqrtf((squares / static_cast<float>(width)) + eps);
        team.write_once(rstd + row, factor);
        team.for_each(width, [&](int i) {
          const auto x = update != nullptr ? team.load(sum, to + i) : team.load(input, from + i);
          const auto y = x * factor * (team.load(weight, i) + weight_offset);
          team.store(output, to + i, residual != nullptr ? y + team.load(residual, to + i) : y);
        });
      });
    });
  }
};

/// With n = input * rstd the normalised row, and g = grad * (weight + weight_offset):
///
///     grad_input = (g - n * mean(g * n)) * rstd + addend,   grad_weight = the sum of grad * n over the rows
///
/// Each team sums its rows' terms of the weight's gradient in shared memory, and writes one row of `weight_terms`
/// [teams, width]. No atomic addition is needed, so the order of the sum follows from the shape alone. `addend`,
/// `grad_input` with `weight`, and `weight_terms` may be null.
struct RmsNormBackward {
  static constexpr const char* kName = "rms_norm_backward";
  /// With fewer rows for a team, `weight_terms` would be a large part of the traffic.
  static constexpr int kRowsOfATeam = 16;

  Format format;
  int64_t rows;
  int width;
  const void* grad;
  const void* input;
  RowStrides input_rows;
  const float* rstd;
  const void* weight;
  float weight_offset;
  const void* addend;
  void* grad_input;
  float* weight_terms;

  static int64_t teams_for(int64_t rows) { return (rows + kRowsOfATeam - 1) / kRowsOfATeam; }

  Grid grid() const { return {teams_for(rows), format.grid(rows, width).lanes, width}; }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      float* const terms = threads.scratch();
      team.for_each(width, [&](int i) { team.store(terms, i, {}); });
      team.for_each_item(rows, [&](int64_t row) {
        const int64_t from = input_rows(row);
        const int64_t to = row * width;
        const float factor = threads.read(rstd + row);
        const auto gain = [&](int i) { return team.load(weight, i) + weight_offset; };
        const float projection = team.sum(width, [&](int i) {
          const auto term = team.load(grad, to + i) * (team.load(input, from + i) * factor);
          team.store(terms, i, team.load(terms, i) + term);
          return grad_input != nullptr ? term * gain(i) : term;
        });
        if (grad_input == nullptr) return;
        const float along_input = projection / static_cast<float>(width) * factor;
        team.for_each(width, [&](int i) {
          const auto result = (team.load(grad, to + i) * gain(i) - team.load(input, from + i) * along_input) * factor;
          team.store(grad_input, to + i, addend != nullptr ? result + team.load(addend, to + i) : result);
        });
      });
      if (weight_terms == nullptr) return;
      team.for_each(width,
                    [&](int i) { team.store(weight_terms, (threads.index() * width) + i, team.load(terms, i)); });
    });
  }
};

}  // namespace braid::ops::cuda
