#include "ops/cpu_convolution.h"

#include "kernels/cpu/product.h"
#include "kernels/cpu/winograd.h"
#include "ops/cpu_kernels.h"
#include "ops/dispatch.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::ops::detail {
namespace {

constexpr int64_t kFilterSide = 3;
constexpr int64_t kFilterSize = kFilterSide * kFilterSide;
/// The tiles whose points are multiplied together. Each product packs its filters anew, which fewer would not repay.
constexpr int64_t kRun = 128;

/// [points, filter size]: the matrix that takes a filter to its points.
const at::Tensor& filter_transform() {
  static const at::Tensor kMatrix = [] {
    const c10::InferenceMode outlives_its_caller(false);
    const at::Tensor line = at::tensor(at::ArrayRef(cpu::kFilterTransform)).view({-1, kFilterSide});
    return at::kron(line, line);
  }();
  return kMatrix;
}

/// [points, out, in]: the points of each filter of `weight`.
at::Tensor points_of_filters(const at::Tensor& transform, const at::Tensor& weight) {
  const at::Tensor points = weight.new_empty({cpu::kPoints, weight.size(0), weight.size(1)});
  tiled_product(points.view({cpu::kPoints, -1}), transform, weight.contiguous().view({-1, kFilterSize}).t(), {});
  return points;
}

cpu::Images images_of(const at::Tensor& channels_last) {
  return {channels_last.data_ptr<float>(), channels_last.size(2), channels_last.size(3), channels_last.size(1)};
}

cpu::Tiles all_tiles(const at::Tensor& output) {
  const int64_t down = at::ceil_div(output.size(2), cpu::kTileSide);
  const int64_t across = at::ceil_div(output.size(3), cpu::kTileSide);
  return {down, across, 0, output.size(0) * down * across};
}

/// The run number `index` of `tiles`, which are cut into runs of `length`.
cpu::Tiles run_of(const cpu::Tiles& tiles, int64_t length, int64_t index) {
  return {tiles.down, tiles.across, tiles.first + index * length, std::min(length, tiles.count - index * length)};
}

/// Working memory for the points of some tiles.
class PointsBuffer {
 public:
  PointsBuffer(int64_t tiles, int64_t channels)
      : channels_(channels), memory_(at::empty({cpu::kPoints, tiles * channels + kCacheLine}, at::kFloat)) {}

  cpu::Points from(int64_t tile) const { return {memory_.data_ptr<float>() + tile * channels_, memory_.stride(0)}; }
  /// The matrix [tiles, channels] at one point.
  template <typename Pointer>
  cpu::Strided<Pointer> matrix(int64_t point) const {
    return {Pointer(from(0).data + point * memory_.stride(0)), channels_, 1};
  }

 private:
  static constexpr int64_t kCacheLine = 16;  // Keeps a tile's points out of one set of the cache.

  int64_t channels_;
  at::Tensor memory_;
};

/// Convolves with `filters` [points, in, out]. Each thread takes runs of tiles through all three steps, so that their
/// points stay in its cache.
at::Tensor convolve(const at::Tensor& any_input, const at::Tensor& filters, const at::Tensor& any_bias,
                    int64_t padding) {
  const at::Tensor input = in_format(any_input, at::MemoryFormat::ChannelsLast);
  const at::Tensor bias = any_bias.defined() ? any_bias.contiguous() : any_bias;
  const int64_t in = filters.size(1);
  const int64_t out = filters.size(2);
  const int64_t growth = 2 * padding - (kFilterSide - 1);
  at::Tensor output = at::empty({input.size(0), out, input.size(2) + growth, input.size(3) + growth}, input.options(),
                                at::MemoryFormat::ChannelsLast);

  const cpu::Tiles tiles = all_tiles(output);
  const int64_t length = std::min(kRun, at::ceil_div<int64_t>(tiles.count, at::get_num_threads()));
  const cpu::Factor first_filters{elements_of(filters), filters.stride(1), filters.stride(2)};
  braid::detail::parallel_for(at::ceil_div(tiles.count, length), [&](int64_t begin, int64_t end) {
    const PointsBuffer patches(length, in);
    const PointsBuffer products(length, out);
    for (int64_t index = begin; index < end; ++index) {
      const cpu::Tiles run = run_of(tiles, length, index);
      cpu::patches_to_points(images_of(input), padding, run, patches.from(0));
      cpu::Factor right = first_filters;
      for (int64_t point = 0; point < cpu::kPoints; ++point, right.data = right.data + filters.stride(0)) {
        cpu::product(
            {run.count, out, in, patches.matrix<cpu::Source>(point), right, {}, products.matrix<cpu::Target>(point)});
      }
      cpu::points_to_tiles(products.from(0), elements_of(bias).as<float>(), run, images_of(output));
    }
  });
  return output;
}

}  // namespace

at::Tensor in_format(const at::Tensor& images, at::MemoryFormat format) {
  const bool to_last = format == at::MemoryFormat::ChannelsLast;
  const int64_t channels = images.size(1);
  const int64_t pixels = images.size(2) * images.size(3);
  if (std::min(channels, pixels) < cpu::kShortestTranspose ||
      !images.is_contiguous(to_last ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast)) {
    return images.contiguous(format);
  }
  at::Tensor result = at::empty_like(images, format);
  const auto* const from = images.const_data_ptr<float>();
  auto* const to = result.data_ptr<float>();
  parallel_each(images.size(0), channels * pixels, [&](int64_t sample) {
    const int64_t offset = sample * channels * pixels;
    cpu::transpose_image(from + offset, to + offset, to_last ? channels : pixels, to_last ? pixels : channels);
  });
  return result;
}

at::Tensor winograd_convolution(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                                int64_t padding) {
  return convolve(input, points_of_filters(filter_transform(), weight).mT(), bias, padding);
}

// The input's gradient is the convolution of the output's gradient with each filter turned by 180 degrees.
at::Tensor winograd_input_gradient(const at::Tensor& gradient, const at::Tensor& weight, int64_t padding) {
  return convolve(gradient, points_of_filters(filter_transform().flip(1), weight), {}, kFilterSide - 1 - padding);
}

// The gradient of the filters' points is a sum over the tiles. The threads share each run of tiles, and then take one
// point each, so that the order of the sum does not depend on their number.
at::Tensor winograd_weight_gradient(const at::Tensor& any_gradient, const at::Tensor& any_input, int64_t padding) {
  constexpr int64_t kShare = 16;
  const at::Tensor gradient = in_format(any_gradient, at::MemoryFormat::ChannelsLast);
  const at::Tensor input = in_format(any_input, at::MemoryFormat::ChannelsLast);
  const int64_t in = input.size(1);
  const int64_t out = gradient.size(1);

  const cpu::Tiles tiles = all_tiles(gradient);
  const int64_t length = std::min(kRun, tiles.count);
  const PointsBuffer patches(length, in);
  const PointsBuffer products(length, out);
  const at::Tensor sums = input.new_empty({cpu::kPoints, out * in});
  for (int64_t index = 0; index * length < tiles.count; ++index) {
    const cpu::Tiles run = run_of(tiles, length, index);
    parallel_each(at::ceil_div(run.count, kShare), kShare * cpu::kPoints * (in + out), [&](int64_t share) {
      const cpu::Tiles own = run_of(run, kShare, share);
      cpu::patches_to_points(images_of(input), padding, own, patches.from(share * kShare));
      cpu::tiles_to_points(images_of(gradient), own, products.from(share * kShare));
    });
    parallel_each(cpu::kPoints, run.count * in * out, [&](int64_t point) {
      const cpu::Target sum = elements_of(sums) + point * sums.stride(0);
      cpu::product({out,
                    in,
                    run.count,
                    products.matrix<cpu::Source>(point).transposed(),
                    patches.matrix<cpu::Source>(point),
                    index == 0 ? cpu::Factor() : cpu::Factor{sum, in, 1},
                    {sum, in, 1}});
    });
  }
  at::Tensor weight_gradient = input.new_empty({out, in, kFilterSide, kFilterSide});
  tiled_product(weight_gradient.view({-1, kFilterSize}), sums.t(), filter_transform(), {});
  return weight_gradient;
}

}  // namespace braid::ops::detail
