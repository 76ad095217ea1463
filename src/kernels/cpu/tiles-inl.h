// Products and transposes of matrices that are small enough to stay in cache, and whose sides are multiples of kSide.
// Highway includes this once for each target, which is what the unusual guard allows.
#if defined(BRAID_OPS_CPU_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRAID_OPS_CPU_TILES_INL_H
#undef BRAID_OPS_CPU_TILES_INL_H
#else
#define BRAID_OPS_CPU_TILES_INL_H
#endif

#include "kernels/cpu/simd-inl.h"

#include <array>
#include <cstdint>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {

inline constexpr int64_t kSide = 16;
static_assert(kSide % kLanes == 0);

template <int64_t Value>
using Fixed = std::integral_constant<int64_t, Value>;

/// A matrix in someone else's memory. A stride is an int64_t, or a Fixed where that saves registers.
template <typename RowStride, typename ColumnStride = Fixed<1>>
struct Matrix {
  float* data;
  RowStride row_stride{};
  ColumnStride column_stride{};

  float* at(int64_t row, int64_t column = 0) const { return data + row * row_stride + column * column_stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {at(row, column), row_stride, column_stride}; }
  Matrix<ColumnStride, RowStride> transposed() const { return {data, column_stride, row_stride}; }
};

enum class Write : uint8_t { Assign, Add };

struct Sides {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

/// A tile of a product, summed in registers. Each step along the depth loads one row of `right` as vectors, and
/// broadcasts each `left(row, k)`, so the left factor can lie in any order.
template <int64_t Rows, int64_t Vectors, typename Left, typename Right>
HWY_INLINE std::array<std::array<Vec, Vectors>, Rows> sum_products(const Left& left, Right right, int64_t depth) {
  std::array<std::array<Vec, Vectors>, Rows> sums;
  for (auto& row : sums) {
    for (Vec& sum : row) sum = splat(0);
  }
  HWY_UNROLL(2)
  for (int64_t k = 0; k < depth; ++k) {
    std::array<Vec, Vectors> factors;
    for (int64_t j = 0; j < Vectors; ++j) factors[j] = load(right.at(k, j * kLanes));
    for (int64_t i = 0; i < Rows; ++i) {
      const Vec factor = splat(left(i, k));
      for (int64_t j = 0; j < Vectors; ++j) sums[i][j] = hn::MulAdd(factor, factors[j], sums[i][j]);
    }
  }
  return sums;
}

inline constexpr bool kManyRegisters = HWY_TARGET <= HWY_AVX3 || !HWY_ARCH_X86;
// Three vectors would just fit in 16 registers, but clang then spills some.
inline constexpr int64_t kTileVectors = kManyRegisters ? 4 : 2;
constexpr int64_t tile_rows(int64_t vectors) {
  if (kManyRegisters) return vectors == 4 ? 4 : 8;
  return vectors == 1 ? 8 : 4;
}

template <Write Mode, int64_t Vectors, typename Result, typename Left, typename Right>
HWY_NOINLINE void multiply_strip(Result product, Left left, Right right, int64_t rows, int64_t depth) {
  constexpr int64_t kRows = tile_rows(Vectors);
  for (int64_t top = 0; top < rows; top += kRows) {
    const Left panel = left.from(top);
    const auto sums =
        sum_products<kRows, Vectors>([&](int64_t i, int64_t k) BRAID_SIMD { return *panel.at(i, k); }, right, depth);
    for (int64_t i = 0; i < kRows; ++i) {
      for (int64_t j = 0; j < Vectors; ++j) {
        float* to = product.at(top + i, j * kLanes);
        store(Mode == Write::Add ? sums[i][j] + load(to) : sums[i][j], to);
      }
    }
  }
}

/// Assigns or adds `left` [rows, depth] times `right` [depth, columns] to `product`, in the widest strips that fit.
template <Write Mode, int64_t Vectors = kTileVectors, typename Result, typename Left, typename Right>
HWY_INLINE void multiply(Result product, Left left, Right right, Sides sides) {
  constexpr int64_t kWidth = Vectors * kLanes;
  int64_t done = 0;
  for (; done + kWidth <= sides.columns; done += kWidth) {
    multiply_strip<Mode, Vectors>(product.from(0, done), left, right.from(0, done), sides.rows, sides.depth);
  }
  if constexpr (Vectors > 1) {
    multiply<Mode, Vectors - 1>(product.from(0, done), left, right.from(0, done),
                                {sides.rows, sides.columns - done, sides.depth});
  }
}

/// Copies `from` [rows, columns] to `to` [columns, rows]. Dealing a square's elements into the even and the odd ones
/// rotates the bits of their indices by one place, so log2(kLanes) deals swap row and column.
template <typename To, typename From>
void transpose(To to, From from, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += kLanes) {
    for (int64_t left = 0; left < columns; left += kLanes) {
      std::array<Vec, kLanes> square;
      for (int64_t i = 0; i < kLanes; ++i) square[i] = load(from.at(top + i, left));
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
      for (int64_t i = 0; i < kLanes; ++i) store(square[i], to.at(left + i, top));
    }
  }
}

}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
