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

/// The host does not wait to look at the term. One that is beyond `limit` makes the sum, and so the norm, infinite.
void add_on_gpu(at::Tensor& sum, const at::Tensor& term, float limit) {
  if (!sum.defined()) sum = at::zeros(term.sizes(), term.options().dtype(at::kDouble));
  if (term.numel() == 0) return;
  // Scaling by a power of two and rounding to a whole number are exact in any dtype that has the range of float32.
  const at::Tensor steps = (term.dtype() == at::kBFloat16 ? term : term.to(at::kFloat)).mul(1 / kGrid).round_();
  sum.add_(steps, kGrid);
  sum.view(-1)[0].masked_fill_(at::linalg_vector_norm(term, INFINITY).to(at::kFloat) >= limit, INFINITY);
}

/// The sum of the squares of multiples of the grid, in units of the grid's square.
class ExactSquares {
 public:
  void add(const at::Tensor& gradient) { gradient.is_cpu() ? square_on_cpu(gradient) : square_on_gpu(gradient); }

  /// Returns the sum, or nothing if an element is not finite or the sum has overflowed. The host waits for its GPU.
  std::optional<Uint128> total() {
    if (!digit_products_.empty()) add_digit_products(at::stack(std::exchange(digit_products_, {})).cpu());
    return overflowed_ ? std::nullopt : std::optional(sum_);
  }

 private:
  static constexpr int kDigits = 3;
  static constexpr int kDigitBits = 18;

  void add_digit_products(const at::Tensor& products) {
    const auto of_piece = products.accessor<int64_t, 2>();
    for (int64_t piece = 0; piece < products.size(0); ++piece) {
      for (int i = 0; i < kDigits * kDigits; ++i) {
        const Uint128 weight = Uint128{1} << (kDigitBits * ((i / kDigits) + (i % kDigits)));
        Uint128 term = 0;
        overflowed_ |= __builtin_mul_overflow(static_cast<Uint128>(of_piece[piece][i]), weight, &term) ||
                       __builtin_add_overflow(sum_, term, &sum_);
      }
      overflowed_ |= of_piece[piece][kDigits * kDigits] != 0;
    }
  }

  void square_on_cpu(const at::Tensor& gradient) {
    for (const double element : std::span(gradient.const_data_ptr<double>(), gradient.numel())) {
      const bool fits = std::abs(element) <= kLargestSum;
      const auto steps = static_cast<uint64_t>(static_cast<int64_t>(fits ? std::abs(element) / kGrid : 0));
      overflowed_ |= !fits || __builtin_add_overflow(sum_, static_cast<Uint128>(steps) * steps, &sum_);
    }
  }

  // A GPU has no integers of 128 bits. It cuts each element into digits, and sums the products of each two digits over
  // pieces that are short enough for 64 bits. The number of elements that do not fit follows those sums.
  void square_on_gpu(const at::Tensor& gradient) {
    constexpr int64_t kPiece = 1 << 22;
    const at::Tensor shifts = at::arange(0, kDigits * kDigitBits, kDigitBits, gradient.options().dtype(at::kLong));
    for (const at::Tensor& piece : gradient.flatten().split(kPiece)) {
      const at::Tensor sizes = piece.abs();
      const at::Tensor unfit = sizes.le(kLargestSum).logical_not_();
      const at::Tensor steps = sizes.masked_fill_(unfit, 0).div_(kGrid).to(at::kLong);
      const at::Tensor digits = steps.bitwise_right_shift(shifts.unsqueeze(1)).bitwise_and_((1 << kDigitBits) - 1);
      digit_products_.push_back(at::cat({(digits.unsqueeze(1) * digits).sum(2).flatten(), unfit.sum().unsqueeze(0)}));
    }
  }

  Uint128 sum_ = 0;
  bool overflowed_ = false;
  Tensors digit_products_;
};

}  // namespace

void detail::add_exactly(at::Tensor& sum, const at::Tensor& term, int64_t terms, const std::string& name) {
  const bool blank = !sum.defined();
  if (!blank && sum.scalar_type() != at::kDouble) {
    throw UsageError("the gradient of '{}' has been rounded, so no exact sum can add to it; zero it first", name);
  }
  const auto limit = static_cast<float>(std::min(kLargestSum / static_cast<double>(terms), kLargestRounded));
  if (!term.is_cpu()) return add_on_gpu(sum, term.to_dense(), limit);
  const at::Tensor floats = term.to_dense().to(at::kFloat).contiguous();
  if (blank) sum = at::empty(term.sizes(), at::kDouble);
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
  ExactSquares own;
  for (const Parameter& parameter : parameters) {
    at::Tensor& gradient = parameter.local().mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.scalar_type() != at::kDouble) {
      throw UsageError(
          "the gradient of '{}' is no exact sum; pass exact_terms to set_precision or fully_shard, and round once a "
          "step",
          parameter.name());
    }
    if (parameter.is_primary(world)) own.add(gradient);
    gradient = gradient.to(parameter.local().scalar_type());
  }

  constexpr int kParts = 4;
  const at::Tensor parts = at::empty({kParts + 1}, at::kLong);
  auto* const part = parts.mutable_data_ptr<int64_t>();
  const std::optional<Uint128> total = own.total();
  for (int i = 0; i < kParts; ++i) part[i] = static_cast<uint32_t>(total.value_or(0) >> (32 * i));
  part[kParts] = total ? 0 : 1;
  world.all_reduce(parts).wait();
  for (int i = 0; i < kParts; ++i) part[i + 1] += part[i] >> 32;
  if (part[kParts] != 0) return INFINITY;
  Uint128 squares = 0;
  for (int i = 0; i < kParts; ++i) squares |= static_cast<Uint128>(static_cast<uint32_t>(part[i])) << (32 * i);
  return std::sqrt(static_cast<double>(squares)) * kGrid;
}

}  // namespace braid
