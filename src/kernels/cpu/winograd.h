#pragma once

// The transforms of Winograd's convolution F(2x2, 3x3), as Lavin and Gray (2015) describe it.
//
// A *tile* is 2 by 2 pixels of the output, and depends on a *patch* of 4 by 4 pixels of the input. A patch and a filter
// are each transformed into 16 *points*, and the products of those points transform back into the tile. That takes 16
// multiplications in place of 36. Summed over the channels, the products at one point are a product of matrices.

#include <array>
#include <cstdint>

namespace braid::ops::cpu {

inline constexpr int64_t kTileSide = 2;
inline constexpr int64_t kPoints = 16;
inline constexpr int64_t kShortestTranspose = 16;

/// Transforms one row or column of a filter.
inline constexpr std::array<float, 12> kFilterTransform = {1, 0, 0, 0.5, 0.5, 0.5, 0.5, -0.5, 0.5, 0, 0, 1};

/// Contiguous memory [samples, height, width, channels].
struct Images {
  float* data;
  int64_t height, width, channels;
};

/// A run of consecutive tiles, numbered by sample, row and column.
struct Tiles {
  int64_t down, across;  ///< The rows and columns of tiles that cover one image of the output.
  int64_t first, count;
};

/// The points of a run of tiles: 16 contiguous matrices [tiles, channels], which begin `stride` floats apart.
struct Points {
  float* data;
  int64_t stride;
};

/// Transforms the tiles' patches of `input`, around which lie `padding` rows and columns of zeros.
void patches_to_points(const Images& input, int64_t padding, const Tiles& tiles, Points points);

/// Transforms products of points into tiles of `output`, and adds `bias` [channels] unless that is null.
void points_to_tiles(Points points, const float* bias, const Tiles& tiles, const Images& output);

/// The backward of `points_to_tiles`: the gradient of the points, from the gradient of the output.
void tiles_to_points(const Images& gradient, const Tiles& tiles, Points points);

/// Copies the contiguous matrix `from` [rows, columns] to `to` [columns, rows], which changes an image's memory format.
/// Neither side is shorter than kShortestTranspose.
void transpose_image(const float* from, float* to, int64_t rows, int64_t columns);

}  // namespace braid::ops::cpu
