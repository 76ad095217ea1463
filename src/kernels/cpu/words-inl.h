// The two kinds of `Arithmetic`. Products multiply *words* of 32 bits, which are kept as floats. A word is one float32
// term of a sum, or two consecutive bfloat16 terms, so one inner loop serves both kinds.
//
// Highway includes this once for each target, which is what the unusual guard allows.
#if defined(BRAID_OPS_CPU_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRAID_OPS_CPU_WORDS_INL_H
#undef BRAID_OPS_CPU_WORDS_INL_H
#else
#define BRAID_OPS_CPU_WORDS_INL_H
#endif

#include "kernels/cpu/simd-inl.h"

#include <cstdint>
#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {

/// `Arithmetic::Float32`.
struct Singles {
  static constexpr int64_t kTerms = 1;

  static HWY_INLINE Vec add_products(Vec left, Vec right, Vec sum) { return hn::MulAdd(left, right, sum); }

  /// The words of the `count` consecutive terms at `from`, and then zeros.
  template <typename T>
  static HWY_INLINE Vec along(const T* from, int64_t count) {
    return Slice{0, count}.load(from);
  }

  /// One word of each of `count` sums, whose terms lie side by side at `from`, and then zeros.
  template <typename D, typename T>
  static HWY_INLINE hn::Vec<D> across(D tag, const T* from, const T* /*next_terms*/, int64_t count) {
    return read_first<hn::MaxLanes(D())>(count, from, T{}, [=](const T* at) BRAID_SIMD { return load(tag, at); });
  }
};

/// `Arithmetic::Bfloat16Pairs`. The earlier term is the lower half of a word.
struct Pairs {
  static constexpr int64_t kTerms = 2;

  static HWY_INLINE Vec add_products(Vec left, Vec right, Vec sum) {
#if HWY_TARGET == HWY_AVX3
    // Highway has this instruction only in its recent releases, and in a target for which all kernels would be compiled
    // once more.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
    return sum;
#else
    const auto lower = [](Vec x) BRAID_SIMD { return hn::BitCast(kTag, hn::ShiftLeft<16>(hn::BitCast(kBits, x))); };
    const auto upper = [](Vec x) BRAID_SIMD { return hn::And(x, hn::BitCast(kTag, hn::Set(kBits, kUpperHalf))); };
    return hn::MulAdd(lower(left), lower(right), hn::MulAdd(upper(left), upper(right), sum));
#endif
  }

  static HWY_INLINE Vec along(const Bfloat16* from, int64_t count) {
    return read_first<kTerms * kLanes>(count, from, Bfloat16{}, [](const Bfloat16* at) BRAID_SIMD {
      Vec words;
      std::memcpy(static_cast<void*>(&words), at, sizeof(words));
      return words;
    });
  }

  /// `next_terms` is null if the sums have no more terms.
  template <typename D>
  static HWY_INLINE hn::Vec<D> across(D tag, const Bfloat16* from, const Bfloat16* next_terms, int64_t count) {
    const auto bits = [=](const Bfloat16* terms) BRAID_SIMD {
      return read_first<hn::MaxLanes(D())>(count, terms, Bfloat16{},
                                           [=](const Bfloat16* at) BRAID_SIMD { return load_bits(tag, at); });
    };
    return hn::BitCast(tag, next_terms == nullptr ? bits(from) : bits(from) | hn::ShiftLeft<16>(bits(next_terms)));
  }

  /// The words of float32 terms, each rounded to the nearest bfloat16.
  static HWY_INLINE Vec round(Vec earlier, Vec later) {
    const auto nudged = [](Vec x) BRAID_SIMD { return hn::BitCast(kBits, x) + hn::Set(kBits, 0x8000); };
    return hn::BitCast(kTag, hn::ShiftRight<16>(nudged(earlier)) | (nudged(later) & hn::Set(kBits, kUpperHalf)));
  }

 private:
  static constexpr uint32_t kUpperHalf = 0xFFFF0000;
};

}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
