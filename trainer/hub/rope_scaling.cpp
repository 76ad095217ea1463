#include "hub/rope_scaling.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace braid::train {
namespace {

/// In the order of `RopeScaling::Type`.
constexpr std::array<std::string_view, 4> kScalingNames = {"llama3", "linear", "yarn", "longrope"};

double stretch(const RopeScaling& scaling, int64_t context) {
  return static_cast<double>(context) / static_cast<double>(scaling.original_seq_len);
}

void read_yarn(const JsonSettings& rope, RopeScaling& scaling) {
  // As in transformers, 0 stands for the default.
  if (const double beta = rope.number("beta_fast", 0); beta != 0) scaling.beta_fast = beta;
  if (const double beta = rope.number("beta_slow", 0); beta != 0) scaling.beta_slow = beta;
  scaling.truncate = rope.flag("truncate", true);
}

void read_mscale(const JsonSettings& rope, bool is_latent, RopeScaling& scaling) {
  const double mscale = rope.number("mscale", 0);
  const double mscale_all_dim = rope.number("mscale_all_dim", 0);
  const double growth = scaling.magnitude() - 1;
  if (is_latent) {
    scaling.mscale = mscale;
    scaling.mscale_all_dim = mscale_all_dim;
  } else if (mscale != 0 && mscale_all_dim != 0) {
    scaling.attention_factor = (1 + (mscale * growth)) / (1 + (mscale_all_dim * growth));
  }
}

}  // namespace

std::string_view scaling_name(const RopeScaling& scaling) {
  return kScalingNames.at(static_cast<size_t>(scaling.type));
}

std::optional<RopeScaling::Type> scaling_type(std::string_view name) {
  const auto index = std::ranges::find(kScalingNames, name) - kScalingNames.begin();
  return index < std::ssize(kScalingNames) ? std::optional(static_cast<RopeScaling::Type>(index)) : std::nullopt;
}

std::optional<RopeScaling> read_scaling(const JsonSettings& rope, int64_t context, bool is_latent) {
  using enum RopeScaling::Type;
  const int64_t original = rope.size(kOriginalContext, context, int64_t{1} << 31);
  const char* key = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  const nlohmann::json name = rope.get(key, "default");
  if (name == "default") return std::nullopt;
  const auto type = scaling_type(name.is_string() ? name.get<std::string>() : "");
  if (!type) rope.refuse(key, fmt::format("default, {} for braid's RoPE", fmt::join(kScalingNames, ", ")));

  RopeScaling scaling{.type = *type, .original_seq_len = original};
  const bool may_imply_factor = type == Yarn || type == LongRope;
  scaling.factor = rope.number("factor", may_imply_factor ? std::optional(stretch(scaling, context)) : std::nullopt);
  if (type == Llama3) {
    scaling.low_freq_factor = rope.number("low_freq_factor");
    scaling.high_freq_factor = rope.number("high_freq_factor");
  } else if (type == Yarn) {
    read_yarn(rope, scaling);
  } else if (type == LongRope) {
    scaling.short_factor = rope.numbers("short_factor");
    scaling.long_factor = rope.numbers("long_factor");
  }
  if (type == Yarn || is_latent) read_mscale(rope, is_latent, scaling);
  if (may_imply_factor && rope.has("attention_factor")) scaling.attention_factor = rope.number("attention_factor");
  return scaling;
}

nlohmann::json scaling_settings(const RopeScaling& scaling, int64_t context) {
  using enum RopeScaling::Type;
  nlohmann::json settings = {{"rope_type", scaling_name(scaling)}, {"factor", scaling.factor}};
  if (scaling.type != Linear) settings[kOriginalContext] = scaling.original_seq_len;
  if (scaling.mscale != 0) settings["mscale"] = scaling.mscale;
  if (scaling.mscale_all_dim != 0) settings["mscale_all_dim"] = scaling.mscale_all_dim;
  if (scaling.type == Llama3) {
    settings.update({{"low_freq_factor", scaling.low_freq_factor}, {"high_freq_factor", scaling.high_freq_factor}});
  } else if (scaling.type == Yarn) {
    settings.update({{"beta_fast", scaling.beta_fast}, {"beta_slow", scaling.beta_slow}});
    if (!scaling.truncate) settings["truncate"] = false;
    if (scaling.attention_factor) settings["attention_factor"] = *scaling.attention_factor;
  } else if (scaling.type == LongRope) {
    settings.update({{"short_factor", scaling.short_factor}, {"long_factor", scaling.long_factor}});
    // transformers 4 ignores LongRoPE's `factor`, whose only effect is on the attention factor.
    const RopeScaling implied{
        .type = LongRope, .factor = stretch(scaling, context), .original_seq_len = scaling.original_seq_len};
    settings["factor"] = implied.factor;
    if (std::abs(scaling.magnitude() - implied.magnitude()) > 1e-9) settings["attention_factor"] = scaling.magnitude();
  }
  return settings;
}

}  // namespace braid::train
