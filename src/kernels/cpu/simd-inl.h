// Vector helpers. Highway includes this once for each target, which is what the unusual guard allows.
#if defined(BRAID_OPS_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRAID_OPS_CPU_SIMD_INL_H
#undef BRAID_OPS_CPU_SIMD_INL_H
#else
#define BRAID_OPS_CPU_SIMD_INL_H
#endif

#include "kernels/cpu/elements.h"

#include <hwy/aligned_allocator.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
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
inline constexpr hn::RebindToUnsigned<Tag> kBits;
inline constexpr int64_t kLanes = hn::MaxLanes(kTag);
inline constexpr float kLog2e = std::numbers::log2e_v<float>;
inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// For the lambdas of inner loops, which take no target from the code around them.
#define BRAID_SIMD HWY_ATTR __attribute__((always_inline))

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

template <typename D>
HWY_INLINE hn::Vec<D> load(D tag, const float* from) {
  return hn::LoadU(tag, from);
}

/// The bits of one bfloat16 in the lower half of each lane.
template <typename D>
HWY_INLINE auto load_bits(D /*tag*/, const Bfloat16* from) {
  return hn::PromoteTo(hn::RebindToUnsigned<D>(),
                       hn::LoadU(hn::Rebind<uint16_t, D>(), reinterpret_cast<const uint16_t*>(from)));
}

template <typename D>
HWY_INLINE hn::Vec<D> load(D tag, const Bfloat16* from) {
  return hn::BitCast(tag, hn::ShiftLeft<16>(load_bits(tag, from)));
}

/// Rounds to the nearest bfloat16, and a tie to the even one, as LibTorch does.
HWY_INLINE void store(Vec value, Bfloat16* to) {
  constexpr hn::Rebind<uint16_t, Tag> kHalves;
  const Vec quiet = hn::IfThenElse(value == value, value, splat(std::numeric_limits<float>::quiet_NaN()));
  const auto bits = hn::BitCast(kBits, quiet);
  const auto rounded = bits + hn::Set(kBits, 0x7FFF) + (hn::ShiftRight<16>(bits) & hn::Set(kBits, 1));
  hn::StoreU(hn::DemoteTo(kHalves, hn::BitCast(hn::RebindToSigned<Tag>(), hn::ShiftRight<16>(rounded))), kHalves,
             reinterpret_cast<uint16_t*>(to));
}

/// Returns `read(from)`, which reads `Size` elements. Those past the first `count` read as `padding`.
template <int64_t Size, typename T, typename Read>
HWY_INLINE auto read_first(int64_t count, const T* from, T padding, const Read& read) {
  if (HWY_LIKELY(count >= Size)) return read(from);
  std::array<T, Size> elements;
  elements.fill(padding);
  std::copy_n(from, count, elements.data());
  return read(elements.data());
}

/// The `count` elements at `offset` of any row. Lanes past them read as `padding` and are not written.
struct Slice {
  int64_t offset;
  int64_t count;

  template <typename T>
  HWY_INLINE Vec load(const T* row, T padding = {}) const {
    return read_first<kLanes>(count, row + offset, padding,
                              [](const T* from) BRAID_SIMD { return HWY_NAMESPACE::load(kTag, from); });
  }

  template <typename T>
  HWY_INLINE void store(Vec value, T* row) const {
    if (count == kLanes) return HWY_NAMESPACE::store(value, row + offset);
    std::array<T, kLanes> lanes;
    HWY_NAMESPACE::store(value, lanes.data());
    std::copy_n(lanes.data(), count, row + offset);
  }
};

/// Calls `body` on each vector's Slice of a row. It is inlined twice, so only the last slice pays for being short.
template <typename Body>
HWY_INLINE void for_slices(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(Slice{offset, kLanes});
  if (offset < size) body(Slice{offset, size - offset});
}

/// Starts to fetch into the cache the `count` elements that begin `distance` after `from`. Those elements need not
/// exist. By itself, the processor is late for short runs that lie far apart.
template <typename T>
HWY_INLINE void prefetch(const T* from, int64_t distance, int64_t count = 1) {
  constexpr int64_t kLine = 64;
  const auto first = std::bit_cast<uintptr_t>(from) + distance * sizeof(T);
  for (size_t offset = 0; offset < count * sizeof(T); offset += kLine)
    __builtin_prefetch(std::bit_cast<const void*>(first + offset));
}

template <typename From, typename To>
HWY_INLINE void convert_row(const From* from, To* to, int64_t size) {
  for_slices(size, [&](Slice at) BRAID_SIMD { at.store(at.load(from), to); });
}

/// Calls `body` with a pointer of the elements' own type.
template <typename Float, typename Body>
HWY_INLINE void with_type(Elements<Float> elements, const Body& body) {
  elements.is_bfloat16() ? body(elements.template as<Bfloat16>()) : body(elements.template as<float>());
}

/// 2^x for x <= 0, to about one unit in the last place. It is 0 below 2^-64, which no sum of probabilities can see,
/// and which keeps products clear of subnormal numbers and their slow arithmetic.
HWY_INLINE Vec exp2(Vec x) {
  // The sum rounds x to an integer n, and holds the exponent field of 2^n in its low bits.
  const Vec shifter = splat(0x1.8p23F + 127);
  const Vec shifted = x + shifter;
  const Vec power = hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(kBits, shifted)));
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
