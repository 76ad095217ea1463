#include "kernels/cpu/winograd.h"

#include "kernels/cpu/targets.h"

#include <algorithm>
#include <array>

// clang-format off
#define HWY_TARGET_INCLUDE "kernels/cpu/winograd.cpp"
#include <hwy/foreach_target.h>
#include "kernels/cpu/tiles-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {
namespace {

template <size_t Size>
using Line = std::array<Vec, Size>;

// The transforms of one row or column, for a vector of channels.
HWY_INLINE Line<4> from_patch(const Line<4>& x) { return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]}; }
HWY_INLINE Line<2> to_tile(const Line<4>& x) { return {x[0] + x[1] + x[2], x[1] - x[2] - x[3]}; }
HWY_INLINE Line<4> from_tile(const Line<2>& x) { return {x[0], x[0] + x[1], x[0] - x[1], hn::Neg(x[1])}; }

/// Transforms the rows of a square, and then its columns. `read` and `write` number a square's elements row by row.
template <size_t From, size_t To, Line<To> (*Transform)(const Line<From>&), typename Read, typename Write>
HWY_INLINE void transform_square(const Read& read, const Write& write) {
  std::array<Line<To>, From> rows;
  Line<From> line;
  for (size_t i = 0; i < From; ++i) {
    for (size_t j = 0; j < From; ++j) line[j] = read(i * From + j);
    rows[i] = Transform(line);
  }
  for (size_t j = 0; j < To; ++j) {
    for (size_t i = 0; i < From; ++i) line[i] = rows[i][j];
    const Line<To> column = Transform(line);
    for (size_t i = 0; i < To; ++i) write(i * To + j, column[i]);
  }
}

/// The pixels of the square that begins `padding` above and to the left of a tile. A pixel outside the image is null.
template <int64_t Side>
HWY_INLINE std::array<float*, Side * Side> pixels_of(const Images& images, int64_t padding, const Tiles& tiles,
                                                     int64_t index) {
  const int64_t tile = tiles.first + index;
  const int64_t sample = tile / (tiles.down * tiles.across);
  const int64_t top = tile / tiles.across % tiles.down * kTileSide - padding;
  const int64_t left = tile % tiles.across * kTileSide - padding;
  std::array<float*, Side * Side> pixels;
  for (int64_t i = 0; i < Side * Side; ++i) {
    const int64_t row = top + i / Side;
    const int64_t column = left + i % Side;
    const bool inside = row >= 0 && row < images.height && column >= 0 && column < images.width;
    pixels[i] =
        inside ? images.data + ((sample * images.height + row) * images.width + column) * images.channels : nullptr;
  }
  return pixels;
}

template <size_t Side, Line<4> (*Transform)(const Line<Side>&)>
HWY_INLINE void squares_to_points(const Images images, int64_t padding, const Tiles tiles, Points points) {
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    const auto pixels = pixels_of<Side>(images, padding, tiles, tile);
    float* const row = points.data + tile * images.channels;
    for_slices(images.channels, [&](Slice at) BRAID_SIMD {
      transform_square<Side, 4, Transform>(
          [&](size_t pixel) BRAID_SIMD { return pixels[pixel] != nullptr ? at.load(pixels[pixel]) : splat(0); },
          [&](size_t point, Vec value) BRAID_SIMD { at.store(value, row + point * points.stride); });
    });
  }
}

void patches_to_points(const Images& input, int64_t padding, const Tiles& tiles, Points points) {
  squares_to_points<4, from_patch>(input, padding, tiles, points);
}

void tiles_to_points(const Images& gradient, const Tiles& tiles, Points points) {
  squares_to_points<kTileSide, from_tile>(gradient, 0, tiles, points);
}

void points_to_tiles(Points points, const float* bias, const Tiles& tiles, const Images& output) {
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    const auto pixels = pixels_of<kTileSide>(output, 0, tiles, tile);
    const float* const row = points.data + tile * output.channels;
    for_slices(output.channels, [&](Slice at) BRAID_SIMD {
      const Vec addend = bias != nullptr ? at.load(bias) : splat(0);
      transform_square<4, kTileSide, to_tile>([&](size_t point)
                                                  BRAID_SIMD { return at.load(row + point * points.stride); },
                                              [&](size_t pixel, Vec value) BRAID_SIMD {
                                                if (pixels[pixel] != nullptr) at.store(value + addend, pixels[pixel]);
                                              });
    });
  }
}

void transpose_image(const float* from, float* to, int64_t rows, int64_t columns) {
  static_assert(kShortestTranspose >= kLanes);
  // A square that would cross an edge is moved back, and copies some elements again. Blocks of squares fill whole lines
  // of the cache on both sides.
  constexpr int64_t kBlock = 64;
  for (int64_t block = 0; block < rows; block += kBlock) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t left = std::min(column, columns - kLanes);
      for (int64_t row = block; row < std::min(rows, block + kBlock); row += kLanes) {
        const int64_t top = std::min(row, rows - kLanes);
        transpose_square([&](int64_t i) BRAID_SIMD { return load(from + (top + i) * columns + left); },
                         [&](int64_t i, Vec line) BRAID_SIMD { store(line, to + (left + i) * rows + top); });
      }
    }
  }
}

}  // namespace
}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braid::ops::cpu {

HWY_EXPORT(patches_to_points);
void patches_to_points(const Images& input, int64_t padding, const Tiles& tiles, Points points) {
  HWY_DYNAMIC_DISPATCH(patches_to_points)(input, padding, tiles, points);
}

HWY_EXPORT(points_to_tiles);
void points_to_tiles(Points points, const float* bias, const Tiles& tiles, const Images& output) {
  HWY_DYNAMIC_DISPATCH(points_to_tiles)(points, bias, tiles, output);
}

HWY_EXPORT(tiles_to_points);
void tiles_to_points(const Images& gradient, const Tiles& tiles, Points points) {
  HWY_DYNAMIC_DISPATCH(tiles_to_points)(gradient, tiles, points);
}

HWY_EXPORT(transpose_image);
void transpose_image(const float* from, float* to, int64_t rows, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(transpose_image)(from, to, rows, columns);
}

}  // namespace braid::ops::cpu
#endif
