#pragma once

// The arithmetic of the GPU's kernels. nvcc compiles it for GPUs, and the tests compile the same text for the CPU.

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define BRAID_DEVICE __device__ __forceinline__
#define BRAID_UNROLL _Pragma("unroll")
#else
#define BRAID_DEVICE inline
#define BRAID_UNROLL
#endif

namespace braid::ops::cuda {

/// The widest load or store of one thread.
inline constexpr int kPackBytes = 16;

struct Bfloat16 {
  uint16_t bits;
};

template <typename To, typename From>
BRAID_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

BRAID_DEVICE float widen(float value) { return value; }
BRAID_DEVICE float widen(Bfloat16 value) { return same_bits<float>(uint32_t{value.bits} << 16); }

/// Rounds to the nearest `T`, and ties to the even one.
template <typename T>
BRAID_DEVICE T narrow(float value) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    const auto bits = same_bits<uint32_t>(value);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return {static_cast<uint16_t>(is_nan ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
  }
}

/// A GPU takes two instructions for this. The relative error grows from 2 units in the last place by one for each unit
/// of |x|.
BRAID_DEVICE float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return expf(x);
#endif
}

/// A GPU takes one instruction for this, in place of a dozen, and is off by at most 2 units in the last place.
BRAID_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

/// N neighbouring elements as they lie in memory, which a thread moves in as few instructions as it can.
template <typename T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Stored {
  T at[N];
};

/// N neighbouring elements in a thread's registers.
template <int N>
struct Pack {
  float at[N];
};

template <int N>
BRAID_DEVICE float element(const Pack<N>& pack, int i) {
  return pack.at[i];
}
BRAID_DEVICE float element(float number, int /*i*/) { return number; }

/// Applies `function` element by element. Each of `others` is a pack, or one number for all elements.
template <typename Function, int N, typename... Others>
BRAID_DEVICE Pack<N> map(const Function& function, const Pack<N>& first, const Others&... others) {
  Pack<N> result;
  BRAID_UNROLL
  for (int i = 0; i < N; ++i) result.at[i] = function(first.at[i], element(others, i)...);
  return result;
}

template <int N, typename Other>
BRAID_DEVICE Pack<N> operator+(const Pack<N>& pack, const Other& other) {
  return map([](float a, float b) { return a + b; }, pack, other);
}

template <int N, typename Other>
BRAID_DEVICE Pack<N> operator-(const Pack<N>& pack, const Other& other) {
  return map([](float a, float b) { return a - b; }, pack, other);
}

template <int N, typename Other>
BRAID_DEVICE Pack<N> operator*(const Pack<N>& pack, const Other& other) {
  return map([](float a, float b) { return a * b; }, pack, other);
}

/// Returns `a * b + c`, rounded once. The kernels are compiled so that no other product is fused with a sum.
template <int N, typename B, typename C>
BRAID_DEVICE Pack<N> multiply_add(const Pack<N>& a, const B& b, const C& c) {
  return map([](float x, float y, float z) { return fmaf(x, y, z); }, a, b, c);
}

template <int N>
BRAID_DEVICE float sum_of(const Pack<N>& pack) {
  float sum = pack.at[0];
  BRAID_UNROLL
  for (int i = 1; i < N; ++i) sum += pack.at[i];
  return sum;
}

template <int N>
BRAID_DEVICE float max_of(const Pack<N>& pack, float least) {
  BRAID_UNROLL
  for (int i = 0; i < N; ++i) least = fmaxf(least, pack.at[i]);
  return least;
}

}  // namespace braid::ops::cuda
