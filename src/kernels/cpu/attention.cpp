// Causal attention in tiles, with the softmax computed on line, so that the scores never exist whole.
//
// Queries are taken kBlock at a time, and a tile holds their scores against a run of keys, *one key to a row*. Vector
// lanes then run across queries: the softmax needs no sum across lanes, and the products fill their vectors whatever
// the head size. With Q, K, V and O as [position, head_dim], and ' for the transpose, a tile adds
//
//   forward    S = K Q'    P = 2^(S - max)     O' += V' P
//   backward   S = K Q'    P = 2^(S - max)     dS = P * (V dO' - rowsum(dO * O))
//              dV += P dO     dK += dS Q     dQ' += K' dS
//
// Dropout multiplies P, once the softmax has summed it, and V dO' by the same factors. A soft cap is applied to S, and
// its slope multiplies dS. Under a sliding window, the tiles that no query sees are left out.
//
// Q is multiplied by log2(e) and the scale as it is read. The division by the softmax's sum is applied to O and to dO,
// which are far smaller than P. The inner loops work on the copies of a `Workspace`, and so know of no strides, odd
// sizes, dtypes or RoPE. Each factor passes through `words_along` or `words_down`, which in float32 do nothing.

#include "kernels/cpu/attention.h"

#include "kernels/cpu/targets.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

// clang-format off
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>
#include "kernels/cpu/heads-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {
namespace {

using PerQuery = std::array<float, kBlock>;

/// Keys [key, key + keys) against the block's queries [query, query + queries).
struct Tile {
  int64_t key;
  int64_t keys;
  int64_t query;
  int64_t queries;
  int64_t lead;  // How many positions its first query lies after its first key.
};

/// The tiles that a block of queries can see. The keys that all of those queries see come in wide tiles. The diagonal
/// and the far edge of the window are staircases of thin tiles, so little of them is masked.
template <typename Body>
HWY_INLINE void for_tiles(Run block, const Attention& problem, const Body& body) {
  const int64_t window = problem.window;
  const int64_t position = problem.query_offset() + block.first;
  int64_t key = std::max<int64_t>(position - window + 1, 0) / kSide * kSide;
  while (key < position + block.count) {
    const bool all_see = key + kSide <= position && position + block.count - key <= window;
    const int64_t keys = all_see ? std::min(kBlock, (position - key) / kSide * kSide) : kSide;
    const int64_t first = std::max<int64_t>(key - position, 0) / kSide * kSide;
    const int64_t last = padded(std::min(block.count, key + keys - 1 + window - position));
    body(Tile{key, keys, first, last - first, position + first - key});
    key += keys;
  }
}

void cap_scores(ByQuery scores, Tile tile, SoftCap soft_cap) {
  for (int64_t key = 0; key < tile.keys; ++key) {
    for (int64_t column = 0; column < tile.queries; column += kLanes)
      store(soft_cap(load(scores.at(key, column))), scores.at(key, column));
  }
}

/// Hides each key from the queries before it, and from those that have left it behind their window.
void mask_scores(ByQuery scores, Tile tile, int64_t window) {
  for (int64_t column = 0; column < tile.queries; column += kLanes) {
    const int64_t lead = tile.lead + column;
    if (lead >= tile.keys - 1 && lead + kLanes <= window) continue;
    const Vec reach = splat(static_cast<float>(window));
    Vec distance = hn::Iota(kTag, 0) + splat(static_cast<float>(lead));
    for (int64_t key = 0; key < tile.keys; ++key, distance -= splat(1)) {
      const auto hidden = hn::Or(distance < splat(0), distance >= reach);
      store(hn::IfThenElse(hidden, splat(kMinusInfinity), load(scores.at(key, column))), scores.at(key, column));
    }
  }
}

/// The problem's soft cap, for scores that have been multiplied by log2(e).
SoftCap cap_of(const Attention& problem) { return SoftCap(problem.soft_cap * kLog2e); }

template <typename Words>
void compute_scores(ByQuery scores, ByPosition keys, ByQuery queries, Tile tile, const Attention& problem) {
  multiply<Words, Write::Assign>(scores, keys.from(tile.key), queries.from(0, tile.query),
                                 {tile.keys, tile.queries, padded(problem.head_dim)});
  if (problem.soft_cap > 0) cap_scores(scores, tile, cap_of(problem));
  mask_scores(scores, tile, problem.window);
}

/// Fills a tile with the factors that dropout gives its weights.
void read_dropout(ByQuery factors, const Attention& problem, Run block, Tile tile) {
  clear(factors, tile.keys);
  const int64_t keys = std::min(tile.keys, problem.keys - tile.key);
  for (int64_t query = tile.query; query < std::min(block.count, tile.query + tile.queries); ++query) {
    const bool* kept =
        problem.kept + (block.head * problem.row_queries + block.first + query) * problem.row_keys + tile.key;
    for (int64_t key = 0; key < keys; ++key) {
      *factors.at(key, query - tile.query) = static_cast<float>(kept[key]) * problem.kept_scale;
    }
  }
}

void apply_dropout(ByQuery weights, ByQuery factors, Tile tile) {
  for (int64_t key = 0; key < tile.keys; ++key) {
    for (int64_t column = 0; column < tile.queries; column += kLanes) {
      store(load(weights.at(key, column)) * load(factors.at(key, column)), weights.at(key, column));
    }
  }
}

/// Turns a tile's scores into weights, and rescales what earlier tiles gave to the new maximum.
void update_softmax(ByQuery scores, ByQuery outputs, PerQuery& maxima, PerQuery& sums, Tile tile, int64_t width) {
  for (int64_t column = 0; column < tile.queries; column += kLanes) {
    const int64_t query = tile.query + column;
    const Vec old_max = load(&maxima[query]);
    Vec max = old_max;
    for (int64_t key = 0; key < tile.keys; key += 4) {
      max = hn::Max(max, hn::Max(hn::Max(load(scores.at(key, column)), load(scores.at(key + 1, column))),
                                 hn::Max(load(scores.at(key + 2, column)), load(scores.at(key + 3, column)))));
    }
    Vec sum = splat(0);
    HWY_UNROLL(4)
    for (int64_t key = 0; key < tile.keys; ++key) {
      const Vec weight = exp2(load(scores.at(key, column)) - max);
      store(weight, scores.at(key, column));
      sum += weight;
    }
    const Vec rescale = exp2(old_max - max);
    store(max, &maxima[query]);
    store(hn::MulAdd(load(&sums[query]), rescale, sum), &sums[query]);
    for (int64_t row = 0; row < width; ++row) store(load(outputs.at(row, query)) * rescale, outputs.at(row, query));
  }
}

template <typename Words>
void forward(const Attention& problem, const Heads<Target>& output, Normaliser* normalisers) {
  Workspace space = Workspace::for_queries(problem);
  Workspace key_space = Workspace::for_keys(problem);
  Workspace value_space = Workspace::for_values(problem);
  const int64_t width = space.width();
  const int64_t value_width = value_space.width();
  const ByPosition keys = key_space.by_position(problem.keys);
  const ByPosition values = value_space.by_position(problem.keys);
  const ByPosition query_rows = space.by_position(kBlock);
  const ByPosition output_rows = value_space.by_position(kBlock);
  const ByQuery queries = space.by_query(width);
  const ByQuery outputs = space.by_query(value_width);
  const ByQuery scores = space.by_query(kBlock);
  const ByQuery dropout = problem.kept == nullptr ? ByQuery{} : space.by_query(kBlock);
  key_space.read(keys, problem.key, {0, problem.keys}, /*rotated=*/true);
  value_space.read(values, problem.value, {0, problem.keys});
  words_along<Words>(keys, keys, padded(problem.keys), width);
  words_down<Words>(values, values, padded(problem.keys), value_width);

  for (int64_t head = 0; head < problem.heads; ++head) {
    for (int64_t first = 0; first < problem.queries; first += kBlock) {
      const Run block{first, std::min(kBlock, problem.queries - first), head};
      space.read(query_rows, problem.query, block, /*rotated=*/true, problem.scale * kLog2e);
      transpose(queries, query_rows, padded(block.count), width);
      words_down<Words>(queries, queries, width, padded(block.count));
      clear(outputs, value_width);
      alignas(64) PerQuery sums{};
      alignas(64) PerQuery maxima;
      // Finite, because a window may hide all of a query's first tile, and the difference of two infinities is NaN.
      maxima.fill(std::numeric_limits<float>::lowest());

      for_tiles(block, problem, [&](Tile tile) BRAID_SIMD {
        compute_scores<Words>(scores, keys, queries, tile, problem);
        update_softmax(scores, outputs, maxima, sums, tile, value_width);
        if (problem.kept != nullptr) {
          read_dropout(dropout, problem, block, tile);
          apply_dropout(scores, dropout, tile);
        }
        multiply<Words, Write::Add>(outputs.from(0, tile.query), values.from(tile.key / Words::kTerms).transposed(),
                                    words_down<Words>(scores, scores, tile.keys, tile.queries),
                                    {value_width, tile.queries, tile.keys});
      });

      for (int64_t query = 0; query < block.count; query += kLanes) {
        const Vec scale = splat(1) / load(&sums[query]);
        for (int64_t row = 0; row < value_width; ++row)
          store(load(outputs.at(row, query)) * scale, outputs.at(row, query));
      }
      transpose(output_rows, outputs, value_width, padded(block.count));
      value_space.write(output, output_rows, block);
      for (int64_t i = 0; i < block.count; ++i)
        normalisers[head * problem.row_queries + first + i] = {maxima[i], sums[i]};
    }
  }
}

/// Divides each query's dO by its softmax's sum, and gives its maximum and its rowsum(dO * O). For pairs, the
/// maximum takes the division over, because dO would have to be rounded again.
template <typename Words>
void normalise_gradients(ByPosition grads, ByPosition outputs, const Normaliser* normalisers, PerQuery& maxima,
                         PerQuery& overlaps, int64_t count, int64_t width) {
  for (int64_t i = 0; i < count; ++i) {
    const auto [max, sum] = normalisers[i];
    const Vec scale = splat(Words::kTerms == 1 ? 1 / sum : 1);
    Vec overlap = splat(0);
    for (int64_t column = 0; column < width; column += kLanes) {
      const Vec grad = load(grads.at(i, column)) * scale;
      store(grad, grads.at(i, column));
      overlap = hn::MulAdd(grad, load(outputs.at(i, column)), overlap);
    }
    maxima[i] = Words::kTerms == 1 ? max : max + std::log2(sum);
    overlaps[i] = sum_lanes(overlap);
  }
}

/// Turns S into P, and V dO' into dS.
void softmax_backward(ByQuery scores, ByQuery grad_scores, const PerQuery& maxima, const PerQuery& overlaps, Tile tile,
                      SoftCap soft_cap) {
  for (int64_t column = 0; column < tile.queries; column += kLanes) {
    const Vec max = load(&maxima[tile.query + column]);
    const Vec overlap = load(&overlaps[tile.query + column]);
    HWY_UNROLL(4)
    for (int64_t key = 0; key < tile.keys; ++key) {
      const Vec score = load(scores.at(key, column));
      const Vec weight = exp2(score - max);
      const Vec grad = weight * (load(grad_scores.at(key, column)) - overlap);
      store(weight, scores.at(key, column));
      store(soft_cap.cap > 0 ? grad * soft_cap.slope(score) : grad, grad_scores.at(key, column));
    }
  }
}

template <typename Words>
void backward(const Attention& problem, const Heads<Source>& output, const Normaliser* normalisers,
              const AttentionGradients& grads) {
  constexpr bool kPairs = Words::kTerms > 1;
  Workspace space = Workspace::for_queries(problem);
  Workspace key_space = Workspace::for_keys(problem);
  Workspace value_space = Workspace::for_values(problem);
  const int64_t width = space.width();
  const int64_t value_width = value_space.width();
  const Run all{0, problem.keys};
  const ByPosition keys = key_space.by_position(all.count);
  const ByPosition values = value_space.by_position(all.count);
  const ByPosition grad_keys = key_space.by_position(all.count);
  const ByPosition grad_values = value_space.by_position(all.count);
  const ByPosition query_rows = space.by_position(kBlock);
  const ByPosition grad_output_rows = value_space.by_position(kBlock);
  const ByPosition output_rows = value_space.by_position(kBlock);
  const ByPosition grad_query_rows = space.by_position(kBlock);
  const ByQuery queries = space.by_query(width);
  const ByQuery grad_outputs = space.by_query(value_width);
  const ByQuery grad_queries = space.by_query(width);
  const ByQuery scores = space.by_query(kBlock);
  const ByQuery dropout = problem.kept == nullptr ? ByQuery{} : space.by_query(kBlock);
  const ByQuery grad_scores = space.by_query(kBlock);
  key_space.read(keys, problem.key, all, /*rotated=*/true);
  value_space.read(values, problem.value, all);
  const ByPosition keys_down =
      words_down<Words>(keys, kPairs ? key_space.by_position(all.count) : keys, padded(all.count), width);
  words_along<Words>(keys, keys, padded(all.count), width);
  words_along<Words>(values, values, padded(all.count), value_width);

  for (int64_t head = 0; head < problem.heads; ++head) {
    clear(grad_keys, padded(all.count));
    clear(grad_values, padded(all.count));
    for (int64_t first = 0; first < problem.queries; first += kBlock) {
      const Run block{first, std::min(kBlock, problem.queries - first), head};
      space.read(query_rows, problem.query, block, /*rotated=*/true, problem.scale * kLog2e);
      value_space.read(grad_output_rows, grads.output, block);
      value_space.read(output_rows, output, block);
      alignas(64) PerQuery maxima{};
      alignas(64) PerQuery overlaps{};
      normalise_gradients<Words>(grad_output_rows, output_rows, normalisers + head * problem.row_queries + first,
                                 maxima, overlaps, block.count, value_width);
      transpose(queries, query_rows, padded(block.count), width);
      transpose(grad_outputs, grad_output_rows, padded(block.count), value_width);
      words_down<Words>(queries, queries, width, padded(block.count));
      words_down<Words>(grad_outputs, grad_outputs, value_width, padded(block.count));
      words_down<Words>(query_rows, query_rows, padded(block.count), width);
      words_down<Words>(grad_output_rows, grad_output_rows, padded(block.count), value_width);
      clear(grad_queries, width);

      for_tiles(block, problem, [&](Tile tile) BRAID_SIMD {
        compute_scores<Words>(scores, keys, queries, tile, problem);
        multiply<Words, Write::Assign>(grad_scores, values.from(tile.key), grad_outputs.from(0, tile.query),
                                       {tile.keys, tile.queries, value_width});
        if (problem.kept != nullptr) {
          read_dropout(dropout, problem, block, tile);
          apply_dropout(grad_scores, dropout, tile);
        }
        softmax_backward(scores, grad_scores, maxima, overlaps, tile, cap_of(problem));
        if (problem.kept != nullptr) apply_dropout(scores, dropout, tile);
        const int64_t first_word = tile.query / Words::kTerms;
        if (grads.value.data) {
          multiply<Words, Write::Add>(grad_values.from(tile.key),
                                      words_along<Words>(scores, scores, tile.keys, tile.queries),
                                      grad_output_rows.from(first_word), {tile.keys, value_width, tile.queries});
        }
        if (grads.key.data) {
          multiply<Words, Write::Add>(grad_keys.from(tile.key),
                                      words_along<Words>(grad_scores, scores, tile.keys, tile.queries),
                                      query_rows.from(first_word), {tile.keys, width, tile.queries});
        }
        if (grads.query.data) {
          multiply<Words, Write::Add>(
              grad_queries.from(0, tile.query), keys_down.from(tile.key / Words::kTerms).transposed(),
              words_down<Words>(grad_scores, scores, tile.keys, tile.queries), {width, tile.queries, tile.keys});
        }
      });

      transpose(grad_query_rows, grad_queries, width, padded(block.count));
      space.write(grads.query, grad_query_rows, block, /*rotated=*/true, problem.scale);
    }
    const auto put = head == 0 ? &Workspace::write : &Workspace::add;
    (key_space.*put)(grads.key, grad_keys, all, /*rotated=*/true, std::numbers::ln2_v<float>);
    (value_space.*put)(grads.value, grad_values, all, /*rotated=*/false, 1);
  }
}

void attention(const Attention& problem, const Heads<Target>& output, Normaliser* normalisers) {
  (problem.arithmetic == Arithmetic::Float32 ? forward<Singles> : forward<Pairs>)(problem, output, normalisers);
}

void attention_backward(const Attention& problem, const Heads<Source>& output, const Normaliser* normalisers,
                        const AttentionGradients& grads) {
  (problem.arithmetic == Arithmetic::Float32 ? backward<Singles> : backward<Pairs>)(problem, output, normalisers,
                                                                                    grads);
}

}  // namespace
}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braid::ops::cpu {

HWY_EXPORT(attention);
void attention(const Attention& problem, const Heads<Target>& output, Normaliser* normalisers) {
  HWY_DYNAMIC_DISPATCH(attention)(problem, output, normalisers);
}

HWY_EXPORT(attention_backward);
void attention_backward(const Attention& problem, const Heads<Source>& output, const Normaliser* normalisers,
                        const AttentionGradients& grads) {
  HWY_DYNAMIC_DISPATCH(attention_backward)(problem, output, normalisers, grads);
}

}  // namespace braid::ops::cpu
#endif
