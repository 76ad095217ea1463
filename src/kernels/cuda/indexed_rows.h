#pragma once

// The kernels that take tokens to their experts and back. Each token has `count` places, which are numbers of rows. A
// place outside the rows is skipped. A team takes a token, so no two teams write the same memory.

#include "kernels/cuda/team.h"

namespace braid::ops::cuda {

/// A token's row of `output` is the sum of the rows at its places, each times its weight, plus its row of `residual`.
struct SumRowsAt {
  static constexpr const char* kName = "sum_rows_at";

  Format format;
  int64_t tokens;
  int count;
  int width;
  int64_t row_count;
  const void* rows;
  const int64_t* places;
  const float* weights;  ///< Null for ones.
  const void* residual;  ///< May be null.
  void* output;

  Grid grid() const { return format.grid(tokens, width); }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      team.for_each_item(tokens, [&](int64_t token) {
        team.for_each(width, [&](int i) {
          decltype(team.load(rows, 0)) sum{};
          for (int64_t choice = token * count; choice < (token + 1) * count; ++choice) {
            const int64_t row = threads.read(places + choice);
            if (row < 0 || row >= row_count) continue;
            const float weight = weights == nullptr ? 1.0F : threads.read(weights + choice);
            sum = multiply_add(team.load(rows, (row * width) + i), weight, sum);
          }
          if (residual != nullptr) sum = sum + team.load(residual, (token * width) + i);
          team.store(output, (token * width) + i, sum);
        });
      });
    });
  }
};

/// For each place of a token, the dot product of the row at that place with the token's row of `others`.
struct DotRowsAt {
  static constexpr const char* kName = "dot_rows_at";

  Format format;
  int64_t tokens;
  int count;
  int width;
  int64_t row_count;
  const void* rows;
  const int64_t* places;
  const void* others;
  float* dots;

  Grid grid() const { return format.grid(tokens, width); }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      team.for_each_item(tokens, [&](int64_t token) {
        for (int64_t choice = token * count; choice < (token + 1) * count; ++choice) {
          const int64_t row = threads.read(places + choice);
          const auto term = [&](int i) {
            return team.load(rows, (row * width) + i) * team.load(others, (token * width) + i);
          };
          team.write_once(dots + choice, team.sum(row < 0 || row >= row_count ? 0 : width, term));
        }
      });
    });
  }
};

}  // namespace braid::ops::cuda
