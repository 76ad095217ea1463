// Copies the factors of a product, as words, into the orders in which the product's tiles read them.
//
// Highway includes this once for each target, which is what the unusual guard allows.
#if defined(BRAID_OPS_CPU_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRAID_OPS_CPU_PACKING_INL_H
#undef BRAID_OPS_CPU_PACKING_INL_H
#else
#define BRAID_OPS_CPU_PACKING_INL_H
#endif

#include "kernels/cpu/product.h"
#include "kernels/cpu/tiles-inl.h"

#include <algorithm>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {

inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kPanel = kTileVectors * kLanes;
/// The words of lines that lie side by side are packed this many at a time, which fills whole lines of the cache.
inline constexpr int64_t kTogether = 4;
inline constexpr int64_t kWordsAhead = 2 * kTogether;

/// Some rows of a left factor, or some columns of a right one: `count` lines of `depth` terms. Words outside read as 0.
/// Each read also prefetches what the packing loops read a little later.
template <typename Words, typename T>
struct Lines {
  Strided<const T*> terms;
  int64_t count;
  int64_t depth;

  int64_t words() const { return ceil_div(depth, Words::kTerms); }
  bool lie_side_by_side() const { return terms.row_stride == 1; }

  /// Consecutive words of one line, unless the lines `lie_side_by_side`.
  HWY_INLINE Vec along(int64_t line, int64_t word) const {
    const int64_t term = word * Words::kTerms;
    if (line >= count) return splat(0);
    const T* const first = terms.data + line * terms.row_stride + term;
    prefetch(first, kLanes * terms.row_stride);
    return Words::along(first, depth - term);
  }

  /// One word of consecutive lines that `lie_side_by_side`.
  template <typename D>
  HWY_INLINE hn::Vec<D> across(D tag, int64_t line, int64_t word) const {
    const int64_t term = word * Words::kTerms;
    const T* const first = terms.data + line + term * terms.column_stride;
    for (int64_t i = 0; i < Words::kTerms; ++i)
      prefetch(first, (kWordsAhead * Words::kTerms + i) * terms.column_stride);
    return Words::across(tag, first, term + 1 < depth ? first + terms.column_stride : nullptr, count - line);
  }
};

/// Packs the columns of a right factor into panels [words, kPanel], which begin `panel_size` floats apart. A panel must
/// have room for its words up to a multiple of kLanes.
template <typename Words, typename T>
HWY_NOINLINE void pack_panels(float* panels, int64_t panel_size, const Lines<Words, T> columns) {
  const auto place = [=](int64_t column, int64_t word)
                         BRAID_SIMD { return panels + column / kPanel * panel_size + word * kPanel + column % kPanel; };
  if (columns.lie_side_by_side()) {
    for (int64_t first = 0; first < columns.words(); first += kTogether) {
      const int64_t end = std::min(first + kTogether, columns.words());
      for (int64_t column = 0; column < columns.count; column += kLanes) {
        for (int64_t word = first; word < end; ++word) store(columns.across(kTag, column, word), place(column, word));
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns.count; column += kLanes) {
    for (int64_t word = 0; word < columns.words(); word += kLanes) {
      transpose_square([&](int64_t i) BRAID_SIMD { return columns.along(column + i, word); },
                       [&](int64_t i, Vec words) BRAID_SIMD { store(words, place(column, word + i)); });
    }
  }
}

/// Packs rows of a left factor that `lie_side_by_side` into strips [words, kTileRows], which begin `strip_size` floats
/// apart. Each strip needs room for 8 floats more.
template <typename Words, typename T>
HWY_NOINLINE void pack_strips(float* strips, int64_t strip_size, const Lines<Words, T> rows) {
  constexpr hn::CappedTag<float, 8> kShort;
  for (int64_t first = 0; first < rows.words(); first += kTogether) {
    const int64_t end = std::min(first + kTogether, rows.words());
    float* strip = strips;
    for (int64_t top = 0; top < rows.count; top += kTileRows, strip += strip_size) {
      for (int64_t word = first; word < end; ++word) {
        // A store may reach into the next word, which is written after it.
        for (int64_t row = 0; row < kTileRows && top + row < rows.count; row += hn::MaxLanes(kShort))
          hn::StoreU(rows.across(kShort, top + row, word), kShort, strip + word * kTileRows + row);
      }
    }
  }
}

/// Copies the other rows of a left factor to rows that begin `stride` floats apart, up to a multiple of kLanes words.
template <typename Words, typename T>
HWY_NOINLINE void pack_rows(float* to, int64_t stride, const Lines<Words, T> rows) {
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t word = 0; word < rows.words(); word += kLanes) store(rows.along(row, word), to + row * stride + word);
  }
}

}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
