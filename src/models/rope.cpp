#include <braid/models/rope.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace braid {
namespace {

/// Returns 0 up to `low`, 1 from `high` on, and the straight line between those.
double ramp(double x, double low, double high) { return std::clamp((x - low) / (high - low), 0.0, 1.0); }

/// Returns how much of its own speed YaRN leaves to a pair, from 0 to 1.
double kept_by_yarn(const RopeScaling& scaling, double theta, double rotary_dim, double pair) {
  const auto pair_that_turns = [&](double times) {
    const double inverse_frequency = static_cast<double>(scaling.original_seq_len) / (2 * std::numbers::pi * times);
    return rotary_dim / 2 * std::log(inverse_frequency) / std::log(theta);
  };
  const double fast = pair_that_turns(scaling.beta_fast);
  const double slow = pair_that_turns(scaling.beta_slow);
  const double low = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(scaling.truncate ? std::ceil(slow) : slow, rotary_dim - 1);
  constexpr double kNarrowestRamp = 1e-3;
  return 1 - ramp(pair, low, high == low ? low + kNarrowestRamp : high);
}

/// Slows each pair down by `scaling.factor`, less the share of its own speed that the pair keeps.
std::vector<float> interpolated(std::vector<float> frequencies, const RopeScaling& scaling, double theta) {
  const auto rotary_dim = static_cast<double>(2 * frequencies.size());
  for (double pair = 0; float& frequency : frequencies) {
    const double turns = static_cast<double>(scaling.original_seq_len) * frequency / (2 * std::numbers::pi);
    double kept = 0;
    if (scaling.type == RopeScaling::Type::Llama3)
      kept = ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor);
    if (scaling.type == RopeScaling::Type::Yarn) kept = kept_by_yarn(scaling, theta, rotary_dim, pair++);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / scaling.factor));
  }
  return frequencies;
}

std::vector<float> divided(std::vector<float> frequencies, const std::vector<double>& factors) {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) frequencies[pair] /= static_cast<float>(factors.at(pair));
  return frequencies;
}

double yarn_magnitude(double factor, double mscale) { return 1 + (mscale * (0.1 * std::log(std::max(factor, 1.0)))); }

}  // namespace

double RopeScaling::score_factor() const { return std::pow(yarn_magnitude(factor, mscale_all_dim), 2); }

double RopeScaling::magnitude() const {
  if (attention_factor) return *attention_factor;
  const double growth = std::log(std::max(factor, 1.0));
  if (type == RopeScaling::Type::Yarn && mscale != 0 && mscale_all_dim != 0)
    return yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim);
  if (type == RopeScaling::Type::Yarn) return yarn_magnitude(factor, 1);
  if (type == RopeScaling::Type::LongRope && growth > 0)
    return std::sqrt(1 + (growth / std::log(static_cast<double>(original_seq_len))));
  return 1;
}

std::shared_ptr<ops::RopeTable> Rope::make_table(int64_t rotary_dim) const {
  const std::vector<float> frequencies = ops::rope_frequencies(rotary_dim, theta);
  if (!scaling) return std::make_shared<ops::RopeTable>(frequencies);
  if (scaling->type != RopeScaling::Type::LongRope)
    return std::make_shared<ops::RopeTable>(interpolated(frequencies, *scaling, theta), scaling->magnitude());
  return std::make_shared<ops::RopeTable>(
      divided(frequencies, scaling->short_factor), scaling->magnitude(),
      ops::RopeTable::LongSequences{scaling->original_seq_len, divided(frequencies, scaling->long_factor)});
}

}  // namespace braid
