#include "comm/shm/fold.h"

#include <braid/error.h>

#include <ATen/OpMathType.h>

#include <array>
#include <type_traits>

namespace braid::detail::shm {
namespace {

/// Elements at a time: the running values stay in the first-level cache.
constexpr size_t kFoldBlock = 512;

/// output[i] = finish(combine(... combine(sources[0][i], sources[1][i]) ..., sources.back()[i]))
template <typename T, typename Combine, typename Finish>
void fold_with(Bytes output, std::span<const std::byte* const> sources, Combine combine, Finish finish) {
  using Wide = at::opmath_type<T>;
  const size_t length = output.size() / sizeof(T);
  for (size_t start = 0; start < length; start += kFoldBlock) {
    const size_t count = std::min(kFoldBlock, length - start);
    const auto source = [&](size_t index) { return reinterpret_cast<const T*>(sources[index]) + start; };
    const auto conclude = [&](const auto* before) {
      T* result = reinterpret_cast<T*>(output.data()) + start;
      const T* last = source(sources.size() - 1);
#pragma omp simd
      for (size_t i = 0; i < count; ++i) result[i] = static_cast<T>(finish(combine(Wide(before[i]), Wide(last[i]))));
    };
    if (sources.size() == 2) {
      conclude(source(0));
      continue;
    }
    std::array<Wide, kFoldBlock> running;
    std::copy_n(source(0), count, running.begin());
    for (size_t index = 1; index + 1 < sources.size(); ++index) {
      const T* next = source(index);
#pragma omp simd
      for (size_t i = 0; i < count; ++i) running[i] = combine(running[i], Wide(next[i]));
    }
    conclude(running.data());
  }
}

template <typename T>
void fold_as(Bytes output, std::span<const std::byte* const> sources, Reduce reduce) {
  using Wide = at::opmath_type<T>;
  const auto add = [](Wide a, Wide b) { return static_cast<Wide>(a + b); };
  const auto same = [](Wide value) { return value; };
  // Only a NaN differs from itself, and it wins, as it does in ATen.
  const auto larger = [](Wide a, Wide b) { return a > b || a != a ? a : b; };   // NOLINT(misc-redundant-expression)
  const auto smaller = [](Wide a, Wide b) { return a < b || a != a ? a : b; };  // NOLINT(misc-redundant-expression)

  if (reduce == Reduce::Sum) fold_with<T>(output, sources, add, same);
  if (reduce == Reduce::Max) fold_with<T>(output, sources, larger, same);
  if (reduce == Reduce::Min) fold_with<T>(output, sources, smaller, same);
  if constexpr (std::is_floating_point_v<Wide>) {
    const auto ranks = static_cast<Wide>(sources.size());
    if (reduce == Reduce::Mean) fold_with<T>(output, sources, add, [ranks](Wide sum) { return sum / ranks; });
  }
}

}  // namespace

void fold(Bytes output, std::span<const std::byte* const> sources, at::ScalarType type, Reduce reduce) {
  switch (type) {
    case at::kFloat:
      return fold_as<float>(output, sources, reduce);
    case at::kDouble:
      return fold_as<double>(output, sources, reduce);
    case at::kHalf:
      return fold_as<at::Half>(output, sources, reduce);
    case at::kBFloat16:
      return fold_as<at::BFloat16>(output, sources, reduce);
    case at::kInt:
      return fold_as<int32_t>(output, sources, reduce);
    case at::kLong:
      return fold_as<int64_t>(output, sources, reduce);
    case at::kByte:
      return fold_as<uint8_t>(output, sources, reduce);
    default:
      throw Error("cannot reduce {}", c10::toString(type));
  }
}

}  // namespace braid::detail::shm
