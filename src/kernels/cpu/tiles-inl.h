// Products and transposes of matrices that are small enough to stay in cache, and whose sides are multiples of kSide.
// Highway includes this once for each target, which is what the unusual guard allows.
#if defined(BRAID_OPS_CPU_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRAID_OPS_CPU_TILES_INL_H
#undef BRAID_OPS_CPU_TILES_INL_H
#else
#define BRAID_OPS_CPU_TILES_INL_H
#endif

#include "kernels/cpu/words-inl.h"

#include <array>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {

inline constexpr int64_t kSide = 16;
static_assert(kSide % kLanes == 0);

constexpr int64_t ceil_div(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t round_up(int64_t size, int64_t unit) { return ceil_div(size, unit) * unit; }

enum class Write : uint8_t { Assign, Add };

struct Sides {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

/// A tile of a product, summed in registers. Each step along the depth loads one row of `right` as vectors, and
/// broadcasts each `left(row, k)`, so the left factor can lie in any order.
template <typename Words, int64_t Rows, int64_t Vectors, typename Left, typename Right>
HWY_INLINE std::array<std::array<Vec, Vectors>, Rows> sum_products(const Left& left, Right right, int64_t depth) {
  std::array<std::array<Vec, Vectors>, Rows> sums;
  for (auto& row : sums) {
    for (Vec& sum : row) sum = splat(0);
  }
  HWY_UNROLL(4)
  for (int64_t k = 0; k < depth; ++k) {
    std::array<Vec, Vectors> factors;
    for (int64_t j = 0; j < Vectors; ++j) factors[j] = load(right.at(k, j * kLanes));
    for (int64_t i = 0; i < Rows; ++i) {
      const Vec factor = splat(left(i, k));
      for (int64_t j = 0; j < Vectors; ++j) sums[i][j] = Words::add_products(factor, factors[j], sums[i][j]);
    }
  }
  return sums;
}

inline constexpr bool kManyRegisters = HWY_TARGET <= HWY_AVX3 || !HWY_ARCH_X86;
// Three vectors would just fit in 16 registers, but clang then spills some.
inline constexpr int64_t kTileVectors = kManyRegisters ? 4 : 2;

template <typename Words, Write Mode, int64_t Vectors, typename Result, typename Left, typename Right>
HWY_NOINLINE void multiply_strip(Result product, Left left, Right right, int64_t rows, int64_t words) {
  // Enough sums to keep the multipliers busy while each sum waits for its last term.
  constexpr int64_t kRows = Vectors == kTileVectors ? 4 : 8;
  for (int64_t top = 0; top < rows; top += kRows) {
    const Left panel = left.from(top);
    const auto sums = sum_products<Words, kRows, Vectors>(
        [&](int64_t i, int64_t k) BRAID_SIMD { return *panel.at(i, k); }, right, words);
    for (int64_t i = 0; i < kRows; ++i) {
      for (int64_t j = 0; j < Vectors; ++j) {
        float* to = product.at(top + i, j * kLanes);
        store(Mode == Write::Add ? sums[i][j] + load(to) : sums[i][j], to);
      }
    }
  }
}

/// Assigns or adds `left` [rows, depth] times `right` [depth, columns] to `product`, in the widest strips that fit. The
/// factors hold words.
template <typename Words, Write Mode, int64_t Vectors = kTileVectors, typename Result, typename Left, typename Right>
HWY_INLINE void multiply(Result product, Left left, Right right, Sides sides) {
  constexpr int64_t kWidth = Vectors * kLanes;
  int64_t done = 0;
  for (; done + kWidth <= sides.columns; done += kWidth) {
    multiply_strip<Words, Mode, Vectors>(product.from(0, done), left, right.from(0, done), sides.rows,
                                         sides.depth / Words::kTerms);
  }
  if constexpr (Vectors > 1) {
    multiply<Words, Mode, Vectors - 1>(product.from(0, done), left, right.from(0, done),
                                       {sides.rows, sides.columns - done, sides.depth});
  }
}

/// The words of `terms` [rows, columns], for a product that sums along each row. Pairs are written to `room`, which may
/// be `terms`.
template <typename Words, typename M>
M words_along(M terms, M room, int64_t rows, int64_t columns) {
  if constexpr (Words::kTerms == 1) return terms;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += 2 * kLanes) {
#if HWY_TARGET == HWY_SCALAR
      store(Pairs::round(load(terms.at(row, column)), load(terms.at(row, column + 1))), room.at(row, column / 2));
#else
      const Vec first = load(terms.at(row, column));
      const Vec second = column + kLanes < columns ? load(terms.at(row, column + kLanes)) : first;
      store(Pairs::round(hn::ConcatEven(kTag, second, first), hn::ConcatOdd(kTag, second, first)),
            room.at(row, column / 2));
#endif
    }
  }
  return room;
}

/// The same for a product that sums down each column.
template <typename Words, typename M>
M words_down(M terms, M room, int64_t rows, int64_t columns) {
  if constexpr (Words::kTerms == 1) return terms;
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t column = 0; column < columns; column += kLanes)
      store(Pairs::round(load(terms.at(row, column)), load(terms.at(row + 1, column))), room.at(row / 2, column));
  }
  return room;
}

/// Passes each column of a square to `write(index, column)`, given its rows as `read(index)`. Dealing the elements into
/// the even and the odd ones rotates the bits of their indices by one place, so log2(kLanes) deals swap row and column.
template <typename Read, typename Write>
HWY_INLINE void transpose_square(const Read& read, const Write& write) {
  std::array<Vec, kLanes> square;
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kLanes; ++i) square[i] = read(i);
#if HWY_TARGET != HWY_SCALAR
  HWY_UNROLL(4)
  for (int64_t dealt = 1; dealt < kLanes; dealt *= 2) {
    std::array<Vec, kLanes> next;
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kTag, square[2 * i + 1], square[2 * i]);
      next[kLanes / 2 + i] = hn::ConcatOdd(kTag, square[2 * i + 1], square[2 * i]);
    }
    for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kLanes; ++i) write(i, square[i]);
}

/// Copies `from` [rows, columns] to `to` [columns, rows].
template <typename To, typename From>
void transpose(To to, From from, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += kLanes) {
    for (int64_t left = 0; left < columns; left += kLanes) {
      transpose_square([&](int64_t i) BRAID_SIMD { return load(from.at(top + i, left)); },
                       [&](int64_t i, Vec column) BRAID_SIMD { store(column, to.at(left + i, top)); });
    }
  }
}

}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
