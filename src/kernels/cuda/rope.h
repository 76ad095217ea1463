#pragma once

#include "kernels/cuda/team.h"

namespace braid::ops::cuda {

/// Rotary position embeddings for up to three tensors [batch, seq, heads, head_dim], each read and written with strides
/// of its own. One launch takes the query and the key out of a packed projection. In backward, one launch rotates their
/// gradients back and puts them into the projection's gradient, beside the value's. A team takes a token.
struct Rope {
  static constexpr const char* kName = "rope";
  static constexpr int kMostParts = 3;

  struct Part {
    int64_t tokens;  ///< batch * seq
    int heads;
    int head_dim;
    int pairs;           ///< Elements i and i + pairs rotate together, for i below `pairs`. The others are copied.
    const float* table;  ///< For each position, the cosines of its `pairs` angles and then their sines.
    const void* input;
    RowStrides input_tokens;
    int64_t input_head_stride;
    void* output;
    RowStrides output_tokens;
    int64_t output_head_stride;
    uint32_t table_rows;  ///< `seq`, or `tokens` if each sequence has rows of its own.
  };

  Format format;
  float direction;  ///< 1 rotates forwards, and -1 back.
  int64_t tokens;   ///< Those of the longest part.
  int count;
  Part parts[kMostParts];

  Grid grid() const {
    return format.grid(tokens, parts[0].heads * (parts[0].pairs > 0 ? parts[0].pairs : parts[0].head_dim));
  }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      team.for_each_item(tokens, [&](int64_t token) {
        for (int part = 0; part < count; ++part) {
          if (token < parts[part].tokens) rotate(team, parts[part], token);
        }
      });
    });
  }

  template <typename Team>
  BRAID_DEVICE void rotate(const Team& team, const Part& part, int64_t token) const {
    const int64_t from = part.input_tokens(token);
    const int64_t to = part.output_tokens(token);
    const int pairs = part.pairs;
    const int64_t angles = int64_t{static_cast<uint32_t>(token) % part.table_rows} * 2 * pairs;
    team.for_each(part.heads * pairs, [&](int i) {
      const int64_t source = from + (i / pairs * part.input_head_stride) + (i % pairs);
      const int64_t target = to + (i / pairs * part.output_head_stride) + (i % pairs);
      const auto first = team.load(part.input, source);
      const auto second = team.load(part.input, source + pairs);
      const auto cos = team.load(part.table, angles + (i % pairs));
      const auto sin = team.load(part.table, angles + pairs + (i % pairs)) * direction;
      team.store(part.output, target, first * cos - second * sin);
      team.store(part.output, target + pairs, second * cos + first * sin);
    });
    const int rest = part.head_dim - (2 * pairs);
    team.for_each(part.heads * rest, [&](int i) {
      const int column = (2 * pairs) + (i % rest);
      team.store(part.output, to + (i / rest * part.output_head_stride) + column,
                 team.load(part.input, from + (i / rest * part.input_head_stride) + column));
    });
  }
};

}  // namespace braid::ops::cuda
