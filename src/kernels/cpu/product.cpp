// The product of two large matrices, after Goto and van de Geijn's scheme.
//
// A block of the right factor, at most kDepth by kBlockColumns, is packed into panels that are one tile wide, and stays
// in the second-level cache. kRows rows of the left factor stay in the first-level cache while they meet every panel.
// They are read where they lie if their elements are contiguous, and are otherwise packed a band at a time. Every
// element of the output sums its terms in one order, however the output is cut into parts.

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/targets.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <cstring>

// clang-format off
#define HWY_TARGET_INCLUDE "kernels/cpu/product.cpp"
#include <hwy/foreach_target.h>
#include "kernels/cpu/tiles-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kRows = 6;
constexpr int64_t kVectors = kManyRegisters ? 4 : 2;
constexpr int64_t kPanel = kVectors * kLanes;
constexpr int64_t kDepth = 256;
constexpr int64_t kBlockColumns = 320;
constexpr int64_t kBand = 96;
constexpr int64_t kCacheLine = 16;
static_assert(kBand % kRows == 0 && kBlockColumns % kPanel == 0);

/// Copies `from` [depth, columns] into panels [depth, kPanel], one after another, with zeros up to a whole vector.
void pack(float* panels, Factor from, int64_t depth, int64_t columns) {
  const auto place = [=](int64_t k, int64_t column) {
    return panels + (column - column % kPanel) * depth + k * kPanel + column % kPanel;
  };
  if (from.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for_slices(columns, [&](Slice at) BRAID_SIMD { store(at.load(from.at(k)), place(k, at.offset)); });
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t count = std::min(kLanes, columns - column);
    const int64_t whole = count == kLanes ? depth - depth % kLanes : 0;
    transpose(Matrix<Fixed<kPanel>>{place(0, column)}, from.from(0, column).transposed(), kLanes, whole);
    for (int64_t k = whole; k < depth; ++k) {
      for (int64_t i = 0; i < kLanes; ++i) place(k, column)[i] = i < count ? *from.at(k, column + i) : 0;
    }
  }
}

/// Up to kRows by kPanel of the output. The left factor's columns are `Step` apart, and the right one is a panel.
template <int64_t Step, int64_t Vectors = kVectors>
HWY_NOINLINE void multiply_tile(const Product& tile) {
  if constexpr (Vectors > 1) {
    if (tile.columns <= (Vectors - 1) * kLanes) return multiply_tile<Step, Vectors - 1>(tile);
  }
  // A short tile computes its last row again in place of the missing ones.
  std::array<const float*, kRows> left;
  for (int64_t i = 0; i < kRows; ++i) {
    const int64_t row = std::min(i, tile.rows - 1);
    left[i] = tile.left.at(row);
    for (int64_t column = 0; column < Vectors * kLanes; column += kCacheLine) {
      hwy::Prefetch(tile.output + row * tile.output_stride + column);
    }
  }
  const auto sums = sum_products<kRows, Vectors>([&](int64_t i, int64_t k) BRAID_SIMD { return left[i][k * Step]; },
                                                 Factor{tile.right.data, kPanel, 1}, tile.depth);
  const auto write = [&](int64_t rows, int64_t columns) BRAID_SIMD {
    const Factor addend = tile.addend;
    float* const output = tile.output;
    const int64_t stride = tile.output_stride;
    HWY_UNROLL(6)
    for (int64_t i = 0; i < kRows; ++i) {
      if (i >= rows) break;
      HWY_UNROLL(4)
      for (int64_t j = 0; j < Vectors; ++j) {
        const Slice at{j * kLanes, j + 1 < Vectors ? kLanes : columns - j * kLanes};
        at.store(addend.data == nullptr ? sums[i][j] : sums[i][j] + at.load(addend.at(i)), output + i * stride);
      }
    }
  };
  if (tile.rows == kRows && tile.columns == Vectors * kLanes) {
    write(kRows, Vectors * kLanes);
  } else {
    write(tile.rows, tile.columns);
  }
}

template <int64_t Step>
void multiply_band(const Product& band, const float* panels) {
  for (int64_t top = 0; top < band.rows; top += kRows) {
    for (int64_t first = 0; first < band.columns; first += kPanel) {
      Product tile = band.part(top, first, std::min(kRows, band.rows - top), std::min(kPanel, band.columns - first));
      tile.right.data = panels + first * band.depth;
      multiply_tile<Step>(tile);
    }
  }
}

/// Copies a band of a left factor whose columns are contiguous into strips [depth, kRows], one after another.
void pack_band(float* strips, Factor band, int64_t rows, int64_t depth) {
  constexpr int64_t kAhead = 8;
  for (int64_t k = 0; k < depth; ++k) {
    const float* const column = band.at(0, k);
    // The columns lie too far apart for the processor to foresee them.
    for (int64_t i = 0; k + kAhead < depth && i < rows + kCacheLine - 1; i += kCacheLine)
      hwy::Prefetch(band.at(std::min(i, rows - 1), k + kAhead));
    int64_t top = 0;
    for (; top + kRows <= rows; top += kRows)
      std::memcpy(strips + top * depth + k * kRows, column + top, kRows * sizeof(float));
    for (int64_t row = top; row < rows; ++row) strips[top * depth + k * kRows + row - top] = column[row];
  }
}

void multiply_block(const Product& block, float* panels, float* strips) {
  pack(panels, block.right, block.depth, block.columns);
  if (block.left.column_stride == 1) return multiply_band<1>(block, panels);
  for (int64_t top = 0; top < block.rows; top += kBand) {
    const int64_t rows = std::min(kBand, block.rows - top);
    pack_band(strips, block.left.from(top, 0), rows, block.depth);
    for (int64_t row = 0; row < rows; row += kRows) {
      Product strip = block.part(top + row, 0, std::min(kRows, rows - row), block.columns);
      strip.left = {strips + row * block.depth, 1, kRows};
      multiply_band<kRows>(strip, panels);
    }
  }
}

void product(const Product& whole) {
  thread_local const auto buffer = allocate_floats(kDepth * (kBlockColumns + kBand));
  // Blocks of one width, because a narrow last block would read the whole left factor for little work.
  const int64_t blocks = (whole.columns + kBlockColumns - 1) / kBlockColumns;
  const int64_t width = (whole.columns + blocks * kPanel - 1) / (blocks * kPanel) * kPanel;
  for (int64_t first = 0; first < whole.columns; first += width) {
    for (int64_t done = 0; done < whole.depth; done += kDepth) {
      Product block = whole.part(0, first, whole.rows, std::min(width, whole.columns - first));
      block.depth = std::min(kDepth, whole.depth - done);
      block.left = block.left.from(0, done);
      block.right = block.right.from(done, 0);
      if (done > 0) block.addend = {block.output, block.output_stride, 1};
      multiply_block(block, buffer.get(), buffer.get() + kDepth * kBlockColumns);
    }
  }
}

}  // namespace
}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braid::ops::cpu {

HWY_EXPORT(product);
void product(const Product& whole) { HWY_DYNAMIC_DISPATCH(product)(whole); }

bool product_beats_blas() {
#if HWY_ARCH_X86
  static const bool beats = __builtin_cpu_is("amd") && (hwy::SupportedTargets() & HWY_AVX2) != 0;
  return beats;
#else
  return false;
#endif
}

}  // namespace braid::ops::cpu
#endif
