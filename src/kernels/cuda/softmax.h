#pragma once

#include "kernels/cuda/team.h"

#include <cfloat>

namespace braid::ops::cuda {

/// The cross-entropy of each row of `logits`, and its gradient. A team takes a row, in up to two passes.
///
/// The first pass finds the row's three *statistics*: its maximum m, the sum s of exp(logit - m), and the target's
/// logit. Each lane keeps a running maximum, and rescales its sum when that grows, so one read is enough. The second
/// pass writes `a * exp(logit - m) / s + b * one_hot(target)`, which may overwrite the logits. A vocabulary that is
/// sharded over ranks takes a launch for each pass, and combines the statistics in between.
struct Softmax {
  static constexpr const char* kName = "softmax";

  struct Statistics {
    float max;
    float sum;
    float chosen;
  };

  Format format;
  int64_t rows;
  int classes;
  const void* logits;
  const int64_t* targets;  ///< A negative target has no logit.
  /// If positive, the gradient is that of the logits before `cap * tanh(logit / cap)`.
  float cap;
  /// If not null, the logits have not been capped yet, and the first pass writes them here when they are.
  void* capped;
  /// If not null, the first pass does not run, and these are its results.
  const Statistics* known_statistics;
  Statistics* statistics;
  /// (a, b) for each row. If null, they are (1, -1) for a row that has a target, and zeros for another.
  const float* factors;
  void* gradient;  ///< If null, the second pass does not run.

  Grid grid() const { return format.grid(rows, classes, kMostLanes); }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      team.for_each_item(rows, [&](int64_t row) {
        const int64_t target = threads.read(targets + row);
        const int column = target >= 0 && target < classes ? static_cast<int>(target) : -1;
        const Statistics found =
            known_statistics != nullptr ? threads.read(known_statistics + row) : measure(team, row, column);
        if (gradient == nullptr) return;
        const float counted = column >= 0 ? 1 : 0;
        differentiate(team, row, column, found, factors != nullptr ? threads.read(factors + (2 * row)) : counted,
                      factors != nullptr ? threads.read(factors + (2 * row) + 1) : -counted);
      });
    });
  }

  template <typename Team>
  BRAID_DEVICE Statistics measure(const Team& team, int64_t row, int column) const {
    const auto add = [&](Statistics before, int i) {
      auto x = team.load(logits, (row * classes) + i);
      if (capped != nullptr)
        x = team.store(capped, (row * classes) + i, map([&](float logit) { return cap * tanhf(logit / cap); }, x));
      const float max = max_of(x, before.max);
      const float sum = sum_of(map([](float shifted) { return fast_exp(shifted); }, x - max));
      BRAID_UNROLL
      for (int j = 0; j < Team::kPack; ++j) before.chosen = i + j == column ? x.at[j] : before.chosen;
      return Statistics{max, fmaf(before.sum, fast_exp(before.max - max), sum), before.chosen};
    };
    const auto combine = [](Statistics a, Statistics b) {
      const float max = fmaxf(a.max, b.max);
      return Statistics{max, (a.sum * fast_exp(a.max - max)) + (b.sum * fast_exp(b.max - max)), a.chosen + b.chosen};
    };
    // From a finite maximum, so that logits of minus infinity give no NaN.
    const Statistics found = team.reduce(classes, Statistics{-FLT_MAX, 0, 0}, add, combine);
    team.write_once(statistics + row, found);
    return found;
  }

  template <typename Team>
  BRAID_DEVICE void differentiate(const Team& team, int64_t row, int column, Statistics found, float a, float b) const {
    const float scale = a / found.sum;
    const float per_cap = cap > 0 ? 1 / cap : 0;
    team.for_each(classes, [&](int i) {
      const auto x = team.load(capped != nullptr ? capped : logits, (row * classes) + i);
      // A row that does not count gets zeros, even if its logits are not finite.
      auto result = map([&](float shifted) { return a == 0 ? 0 : fast_exp(shifted) * scale; }, x - found.max);
      BRAID_UNROLL
      for (int j = 0; j < Team::kPack; ++j) result.at[j] += i + j == column ? b : 0;
      if (cap > 0) result = result * map([](float tanh) { return fmaxf(1 - (tanh * tanh), 0); }, x * per_cap);
      team.store(gradient, (row * classes) + i, result);
    });
  }
};

}  // namespace braid::ops::cuda
