// Vector helpers. Highway includes this once for each target, which is what the unusual guard allows.
#if defined(BRAID_OPS_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRAID_OPS_CPU_SIMD_INL_H
#undef BRAID_OPS_CPU_SIMD_INL_H
#else
#define BRAID_OPS_CPU_SIMD_INL_H
#endif

#include <hwy/aligned_allocator.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <new>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vec = hn::Vec<Tag>;
inline constexpr Tag kTag;
inline constexpr int64_t kLanes = hn::MaxLanes(kTag);
inline constexpr float kLog2e = std::numbers::log2e_v<float>;
inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

using Floats = hwy::AlignedFreeUniquePtr<float[]>;
inline Floats allocate_floats(int64_t size) {
  Floats floats = hwy::AllocateAligned<float>(size);
  if (!floats) throw std::bad_alloc();
  return floats;
}

HWY_INLINE Vec splat(float value) { return hn::Set(kTag, value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(kTag, from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, kTag, to); }
HWY_INLINE float sum_lanes(Vec value) { return hn::GetLane(hn::SumOfLanes(kTag, value)); }

/// The `count` elements at `offset` of any row. Lanes past them read as `padding` and are not written.
struct Slice {
  int64_t offset;
  int64_t count;

  HWY_INLINE Vec load(const float* row, float padding = 0) const {
    if (count == kLanes) return hn::LoadU(kTag, row + offset);
    std::array<float, kLanes> lanes;
    lanes.fill(padding);
    std::copy_n(row + offset, count, lanes.data());
    return hn::LoadU(kTag, lanes.data());
  }

  HWY_INLINE void store(Vec value, float* row) const {
    if (count == kLanes) return hn::StoreU(value, kTag, row + offset);
    std::array<float, kLanes> lanes;
    hn::StoreU(value, kTag, lanes.data());
    std::copy_n(lanes.data(), count, row + offset);
  }
};

// For the lambdas of inner loops, which take no target from the code around them.
#define BRAID_SIMD HWY_ATTR __attribute__((always_inline))

/// Calls `body` on each vector's Slice of a row. It is inlined twice, so only the last slice pays for being short.
template <typename Body>
HWY_INLINE void for_slices(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(Slice{offset, kLanes});
  if (offset < size) body(Slice{offset, size - offset});
}

/// 2^x for x <= 0, to about one unit in the last place. It is 0 below 2^-64, which no sum of probabilities can see,
/// and which keeps products clear of subnormal numbers and their slow arithmetic.
HWY_INLINE Vec exp2(Vec x) {
  // The sum rounds x to an integer n, and holds the exponent field of 2^n in its low bits.
  const Vec shifter = splat(0x1.8p23F + 127);
  const Vec shifted = x + shifter;
  const Vec power = hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), shifted)));
  const Vec fraction = x - (shifted - shifter);
  // A minimax fit of 2^f on [-1/2, 1/2] that is exact at 0.
  Vec fit = splat(0.00132647273F);
  // NOLINTNEXTLINE(modernize-use-std-numbers): the fit is near ln 2, and must not be it.
  for (const float coefficient : {0.00967151299F, 0.0555073358F, 0.240222424F, 0.693147004F, 1.0F})
    fit = hn::MulAdd(fit, fraction, splat(coefficient));
  return hn::IfThenZeroElse(x < splat(-64), fit * power);
}

/// tanh(x), to a few units in the last place.
HWY_INLINE Vec tanh(Vec x) {
  // Near 0, the exponential form would subtract nearly equal numbers. This is a minimax fit on [-1/2, 1/2].
  const Vec square = x * x;
  Vec fit = splat(0.0172569885F);
  for (const float coefficient : {-0.0530529496F, 0.133259873F, -0.333331484F})
    fit = hn::MulAdd(fit, square, splat(coefficient));
  const Vec near_zero = hn::MulAdd(fit * square, x, x);
  const auto is_near_zero = square < splat(0.25F);
  if (hn::AllTrue(kTag, is_near_zero)) return near_zero;
  const Vec decayed = exp2(hn::Abs(x) * splat(-2 * kLog2e));
  return hn::IfThenElse(is_near_zero, near_zero, hn::CopySign((splat(1) - decayed) / (splat(1) + decayed), x));
}

/// `cap * tanh(x / cap)`, which keeps scores and logits between -cap and cap.
struct SoftCap {
  explicit SoftCap(float cap) : cap(cap), inverse(cap > 0 ? 1 / cap : 0) {}

  HWY_INLINE Vec operator()(Vec x) const { return tanh(x * splat(inverse)) * splat(cap); }

  /// The derivative at the x that gave `capped`. It is 0 for a masked score, which is minus infinity.
  HWY_INLINE Vec slope(Vec capped) const {
    const Vec ratio = capped * splat(inverse);
    return hn::Max(hn::NegMulAdd(ratio, ratio, splat(1)), splat(0));
  }

  float cap;
  float inverse;
};

/// Rotates pairs [begin, end) of a head, `Lanes(tag)` at a time, and scales them.
template <typename D>
HWY_INLINE void rotate_pairs(D tag, const float* input, const float* table, float direction, float scale, float* output,
                             int64_t half, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; i += hn::MaxLanes(tag)) {
    const auto cos = hn::LoadU(tag, table + i) * hn::Set(tag, scale);
    const auto sin = hn::LoadU(tag, table + half + i) * hn::Set(tag, scale * direction);
    const auto first = hn::LoadU(tag, input + i);
    const auto second = hn::LoadU(tag, input + half + i);
    hn::StoreU(hn::NegMulAdd(second, sin, first * cos), tag, output + i);
    hn::StoreU(hn::MulAdd(first, sin, second * cos), tag, output + half + i);
  }
}

/// `scale` times the result of `rope`. Eight lanes, so that half of a small head still fills a vector.
HWY_INLINE void rotate(const float* input, const float* table, int64_t rotated, float direction, float scale,
                       float* output, int64_t size) {
  constexpr hn::CappedTag<float, 8> kWide;
  const int64_t half = rotated / 2;
  const int64_t whole = half - half % static_cast<int64_t>(hn::MaxLanes(kWide));
  rotate_pairs(kWide, input, table, direction, scale, output, half, 0, whole);
  rotate_pairs(hn::CappedTag<float, 1>(), input, table, direction, scale, output, half, whole, half);
  for (int64_t i = rotated; i < size; ++i) output[i] = input[i] * scale;
}

}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
