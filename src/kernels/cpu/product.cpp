// The product of two large matrices, after Goto and van de Geijn's scheme.
//
// A block of the right factor is packed into panels that are one tile wide, and stays in the second-level cache. A
// strip of kTileRows rows of the left factor stays in the first-level cache while it meets every panel. Those rows are
// read where they lie if they are contiguous float32, and are otherwise packed. Packing is also where bfloat16 is
// widened or paired, so the tiles know only words and float32 sums.
//
// Each product packs its weight anew. Most of that time goes to reading the weight from memory, which a packed copy
// that was kept between microbatches would need too.

#include "kernels/cpu/product.h"

#include "kernels/cpu/targets.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <memory>
#include <type_traits>

// clang-format off
#define HWY_TARGET_INCLUDE "kernels/cpu/product.cpp"
#include <hwy/foreach_target.h>
#include "kernels/cpu/packing-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kShortTileRows = 4;
constexpr int64_t kCacheLine = 16;

/// The largest block of the right factor.
struct BlockSize {
  int64_t words;
  int64_t columns;

  // A line more, so that neither the panels nor the strips all begin in one set of the cache.
  constexpr int64_t panel_size() const { return words * kPanel + kCacheLine; }
  constexpr int64_t strip_size() const { return words * kTileRows + kCacheLine; }
  constexpr int64_t size() const { return columns / kPanel * panel_size(); }
};
constexpr BlockSize kDeepBlock{256, 320};
// For a transposed left factor, which is packed once for each block of columns.
constexpr BlockSize kWideBlock{128, 640};
constexpr int64_t kBand = 32 * kTileRows;  // The rows of a transposed left factor that are packed together.
constexpr size_t kHugePage = size_t{2} << 20;

/// A thread's working memory. In small pages, the panels would fall unevenly on the sets of the second-level cache.
struct alignas(kHugePage) Buffers {
  std::array<float, std::max(kDeepBlock.size(), kWideBlock.size())> panels;
  std::array<float, kBand / kTileRows * kWideBlock.strip_size()> strips;
  std::array<float, 1200 * kDeepBlock.columns> sums;  // Of a bfloat16 output, from one block to the next.
};
static_assert(sizeof(Buffers) == kHugePage);

Buffers& own_buffers() {
  thread_local const auto buffers = [] {
    auto made = std::make_unique_for_overwrite<Buffers>();
    madvise(made.get(), sizeof(Buffers), MADV_HUGEPAGE);
    return made;
  }();
  return *buffers;
}

/// Up to kTileRows rows of a block's product.
struct Strip {
  int64_t rows, columns, words;
  const float* panels;
  int64_t panel_size;
  Strided<const float*> left, addend;
  Strided<float*> sums;
};

/// The strip's tiles from column `first` on, each of `Rows` by `Vectors` vectors while that many are left. The words of
/// a row of the left factor are `Step` apart.
template <typename Words, int64_t Step, int64_t Rows = kTileRows, int64_t Vectors = kTileVectors>
HWY_NOINLINE void multiply_tiles(const Strip strip, int64_t first = 0) {
  if constexpr (Rows > kShortTileRows && Vectors == kTileVectors) {
    if (strip.rows <= kShortTileRows) return multiply_tiles<Words, Step, kShortTileRows>(strip);
  }
  // A short tile computes its last row again in place of the missing ones.
  std::array<const float*, Rows> left;
  for (int64_t i = 0; i < Rows; ++i)
    left[i] = strip.left.data + (Step == 1 ? std::min(i, strip.rows - 1) * strip.left.row_stride : i);
  const float* panel = strip.panels + first / kPanel * strip.panel_size;
  for (; first + (Vectors - 1) * kLanes < strip.columns; first += Vectors * kLanes, panel += strip.panel_size) {
    const auto prefetch_tile = [&](auto matrix) BRAID_SIMD {
      for (int64_t i = 0; i < Rows; ++i) prefetch(matrix.data, i * matrix.row_stride + first, Vectors * kLanes);
    };
    prefetch_tile(strip.sums);
    if (strip.addend.data != nullptr && strip.addend.data != strip.sums.data) prefetch_tile(strip.addend);
    const auto sums =
        sum_products<Words, Rows, Vectors>([&](int64_t i, int64_t k) BRAID_SIMD { return left[i][k * Step]; },
                                           Strided<const float*>{panel, kPanel, 1}, strip.words);
    const auto write = [&](int64_t rows, int64_t columns) BRAID_SIMD {
      HWY_UNROLL(6)
      for (int64_t i = 0; i < Rows; ++i) {
        if (i >= rows) break;
        HWY_UNROLL(4)
        for (int64_t j = 0; j < Vectors; ++j) {
          const Slice at{first + j * kLanes, j + 1 < Vectors ? kLanes : std::min(columns - j * kLanes, kLanes)};
          at.store(strip.addend.data == nullptr ? sums[i][j] : sums[i][j] + at.load(strip.addend.at(i)),
                   strip.sums.at(i));
        }
      }
    };
    if (HWY_LIKELY(strip.rows == Rows && first + Vectors * kLanes <= strip.columns)) {
      write(Rows, Vectors * kLanes);
    } else {
      write(strip.rows, strip.columns - first);
    }
  }
  if constexpr (Vectors > 1) {
    if (first < strip.columns) multiply_tiles<Words, Step, Rows, Vectors - 1>(strip, first);
  }
}

template <typename T, typename Pointer>
auto typed(Strided<Pointer> matrix) {
  return Strided<decltype(matrix.data.template as<T>())>{matrix.data.template as<T>(), matrix.row_stride,
                                                         matrix.column_stride};
}

template <typename From, typename To>
HWY_NOINLINE void convert_rows(Strided<From> from, Strided<To> to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) convert_row(from.at(row), to.at(row), columns);
}

/// Writes a block's product to the float32 `sums`. A bfloat16 output gets those sums too, rounded.
template <typename Words, typename T>
void multiply_block(const Product& block, Strided<float*> sums, BlockSize size, Buffers& buffers) {
  const auto lines = [&](Factor matrix, int64_t count) {
    return Lines<Words, T>{typed<T>(matrix), count, block.depth};
  };
  const auto columns = lines(block.right.transposed(), block.columns);
  pack_panels(buffers.panels.data(), size.panel_size(), columns);

  float* const packed = buffers.strips.data();
  for (int64_t top = 0; top < block.rows; top += kTileRows) {
    const Product part = block.part(top, 0, std::min(kTileRows, block.rows - top), block.columns);
    Strip strip{part.rows,
                part.columns,
                columns.words(),
                buffers.panels.data(),
                size.panel_size(),
                typed<float>(part.left),
                typed<float>(part.addend),
                sums.from(top, 0)};
    if (part.addend.data.is_bfloat16()) {
      convert_rows(typed<Bfloat16>(part.addend), strip.sums, part.rows, part.columns);
      strip.addend = {strip.sums.data, sums.row_stride, 1};
    }
    if (part.left.column_stride != 1) {
      if (top % kBand == 0) pack_strips(packed, size.strip_size(), lines(part.left, std::min(kBand, block.rows - top)));
      strip.left.data = packed + top % kBand / kTileRows * size.strip_size();
      multiply_tiles<Words, kTileRows>(strip);
    } else {
      if constexpr (!std::is_same_v<T, float>) {
        pack_rows(packed, size.words, lines(part.left, part.rows));
        strip.left = {packed, size.words, 1};
      }
      multiply_tiles<Words, 1>(strip);
    }
    if (part.output.data.is_bfloat16()) convert_rows(strip.sums, typed<Bfloat16>(part.output), part.rows, part.columns);
  }
}

/// The length of equal runs, each a multiple of `unit` and at most `most`, that cover `size`. A thin last block would
/// read the whole left factor or output for little work.
int64_t even_runs(int64_t size, int64_t most, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

template <typename Words, typename T>
void multiply_blocks(const Product& whole) {
  Buffers& buffers = own_buffers();
  const bool rounds = whole.output.data.is_bfloat16();
  const BlockSize size = whole.left.column_stride == 1 ? kDeepBlock : kWideBlock;
  const int64_t height =
      rounds ? even_runs(whole.rows, std::ssize(buffers.sums) / size.columns, kTileRows) : whole.rows;
  const int64_t width = even_runs(whole.columns, size.columns, kPanel);
  const int64_t depth = even_runs(whole.depth, size.words * Words::kTerms, kCacheLine * Words::kTerms);
  for (int64_t top = 0; top < whole.rows; top += height) {
    for (int64_t first = 0; first < whole.columns; first += width) {
      const Product part =
          whole.part(top, first, std::min(height, whole.rows - top), std::min(width, whole.columns - first));
      const Strided<float*> sums = rounds ? Strided<float*>{buffers.sums.data(), width, 1} : typed<float>(part.output);
      for (int64_t done = 0; done < whole.depth; done += depth) {
        Product block = part;
        block.depth = std::min(depth, whole.depth - done);
        block.left = part.left.from(0, done);
        block.right = part.right.from(done, 0);
        if (done > 0) block.addend = {sums.data, sums.row_stride, 1};
        if (done + depth < whole.depth) block.output = {};
        multiply_block<Words, T>(block, sums, size, buffers);
      }
    }
  }
}

void product(const Product& whole) {
  if (!whole.left.data.is_bfloat16()) return multiply_blocks<Singles, float>(whole);
  if (whole.arithmetic == Arithmetic::Float32) return multiply_blocks<Singles, Bfloat16>(whole);
  multiply_blocks<Pairs, Bfloat16>(whole);
}

}  // namespace
}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braid::ops::cpu {

HWY_EXPORT(product);
void product(const Product& whole) { HWY_DYNAMIC_DISPATCH(product)(whole); }

}  // namespace braid::ops::cpu
#endif
