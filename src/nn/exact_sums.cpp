#include "nn/exact_sums.h"

#include <braid/error.h>
#include <braid/nn/precision.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <unordered_set>

namespace braid {
namespace {

constexpr double kGrid = 0x1p-42;
constexpr double kLargestSum = 0x1p11;
// The last bit of a double near this is worth kGrid, so adding it and taking it away again rounds.
constexpr double kRounder = 0x1.8p10;
constexpr double kLargestRounded = 0x1p9;

__extension__ using Uint128 = unsigned __int128;

// Returns the number of terms that are beyond `limit`, or are not numbers.
template <bool Blank>
float add_rounded(double* sums, const float* terms, int64_t count, float limit) {
  float beyond = 0;
#pragma omp simd reduction(+ : beyond)
  for (int64_t i = 0; i < count; ++i) {
    beyond += std::abs(terms[i]) < limit ? 0.0F : 1.0F;
    sums[i] = (Blank ? 0 : sums[i]) + ((terms[i] + kRounder) - kRounder);
  }
  return beyond;
}

}  // namespace

void detail::add_exactly(at::Tensor& sum, const at::Tensor& term, int64_t terms, const std::string& name) {
  if (!term.is_cpu()) throw UsageError("exact sums are for the CPU, but '{}' is on {}", name, term.device().str());
  const at::Tensor floats = term.to_dense().to(at::kFloat).contiguous();
  const bool blank = !sum.defined();
  if (!blank && sum.scalar_type() != at::kDouble) {
    throw UsageError("the gradient of '{}' has been rounded, so no exact sum can add to it; zero it first", name);
  }
  if (blank) sum = at::empty(term.sizes(), at::kDouble);
  const auto limit = static_cast<float>(std::min(kLargestSum / static_cast<double>(terms), kLargestRounded));
  const auto add = blank ? add_rounded<true> : add_rounded<false>;
  if (add(sum.mutable_data_ptr<double>(), floats.const_data_ptr<float>(), floats.numel(), limit) == 0) return;
  // What is not finite stays so in every sum, where all ranks find it together.
  if (!floats.isfinite().all().item<bool>()) return;
  throw Error(
      "a microbatch's gradient of '{}' has an element of {:g}, but exact sums of {} terms overflow unless each is "
      "below {:g}; lower the learning rate, or scale the loss down",
      name, floats.abs().max().item<double>(), terms, limit);
}

// The squares of multiples of the grid are added as integers, which travel in four parts of 32 bits.
double round_exact_gradients(const Parameters& parameters, const Group& world) {
  Uint128 squares = 0;
  bool overflowed = false;
  for (const Parameter& parameter : parameters) {
    at::Tensor& gradient = parameter.local().mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.scalar_type() != at::kDouble) {
      throw UsageError(
          "the gradient of '{}' is no exact sum; pass exact_terms to set_precision or fully_shard, and round once a "
          "step",
          parameter.name());
    }
    const auto counted = static_cast<size_t>(parameter.is_primary(world) ? gradient.numel() : 0);
    for (const double element : std::span(gradient.const_data_ptr<double>(), counted)) {
      const bool fits = std::abs(element) <= kLargestSum;
      const auto steps = static_cast<uint64_t>(static_cast<int64_t>(fits ? std::abs(element) / kGrid : 0));
      overflowed |= !fits || __builtin_add_overflow(squares, static_cast<Uint128>(steps) * steps, &squares);
    }
    gradient = gradient.to(parameter.local().scalar_type());
  }

  constexpr int kParts = 4;
  const at::Tensor parts = at::empty({kParts + 1}, at::kLong);
  auto* const part = parts.mutable_data_ptr<int64_t>();
  for (int i = 0; i < kParts; ++i) part[i] = static_cast<uint32_t>(squares >> (32 * i));
  part[kParts] = overflowed ? 1 : 0;
  world.all_reduce(parts).wait();
  for (int i = 0; i < kParts; ++i) part[i + 1] += part[i] >> 32;
  if (part[kParts] != 0) return INFINITY;
  squares = 0;
  for (int i = 0; i < kParts; ++i) squares |= static_cast<Uint128>(static_cast<uint32_t>(part[i])) << (32 * i);
  return std::sqrt(static_cast<double>(squares)) * kGrid;
}

}  // namespace braid
