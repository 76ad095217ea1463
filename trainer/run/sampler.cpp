#include "run/sampler.h"

#include "hub/end_tokens.h"
#include "hub/json_settings.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace braid::train {
namespace {

/// The temperature, top_k and top_p that apply when neither an option nor a setting gives them.
struct SamplingDefaults {
  double temperature;
  double top_k;
  double top_p;
};
constexpr SamplingDefaults kBraidSampling{0.8, 0, 0.95};
constexpr SamplingDefaults kTransformersSampling{1, 50, 1};

double not_negative(const JsonSettings& settings, const char* key, double fallback) {
  constexpr double kLargest = 1e15;
  const double value = settings.number(key, fallback);
  if (!(value >= 0 && value <= kLargest)) settings.refuse(key, "0 or more");
  return value;
}

/// The length of a sequence with its prompt, from a setting that counts new tokens or else from one that counts all.
int64_t length_limit(const JsonSettings& settings, const char* of_new, const char* of_all, int64_t prompt,
                     int64_t usual_new) {
  const auto all = static_cast<int64_t>(not_negative(settings, of_all, static_cast<double>(prompt + usual_new)));
  return settings.has(of_new) ? prompt + static_cast<int64_t>(not_negative(settings, of_new, 0)) : all;
}

void forbid(const at::Tensor& logits, const std::vector<int64_t>& tokens) {
  for (const int64_t token : tokens) {
    if (token >= 0 && token < logits.numel()) logits[token] = -INFINITY;
  }
}

}  // namespace

Sampler::Sampler(const nlohmann::json& settings, const GenerateOptions& options, int64_t prompt_length)
    : generator_(at::make_generator<at::CPUGeneratorImpl>(options.seed.value_or(0))) {
  constexpr int64_t kUsualNewTokens = 200;
  const JsonSettings own{settings};
  const SamplingDefaults defaults = own.flag("do_sample", false) ? kTransformersSampling : kBraidSampling;
  const double temperature = not_negative(own, "temperature", defaults.temperature);
  const bool is_greedy = !own.flag("do_sample", true) && !options.top_k && !options.top_p;
  temperature_ = options.temperature.value_or(is_greedy ? 0 : temperature);
  top_k_ = options.top_k.value_or(static_cast<int64_t>(not_negative(own, "top_k", defaults.top_k)));
  top_p_ = options.top_p.value_or(not_negative(own, "top_p", defaults.top_p));
  repetition_penalty_ = options.repetition_penalty.value_or(own.number("repetition_penalty", 1));
  if (!(repetition_penalty_ > 0)) own.refuse("repetition_penalty", "above 0");
  least_length_ = length_limit(own, "min_new_tokens", "min_length", prompt_length, 0);
  most_length_ = length_limit(own, "max_new_tokens", "max_length", prompt_length, kUsualNewTokens);
  if (options.tokens) {
    most_length_ = prompt_length + std::min(*options.tokens, INT64_MAX - prompt_length);
  } else if (!has_room(prompt_length)) {
    notices_.push_back(fmt::format("{} leaves no room for a token after the prompt; pass --tokens", kGenerationFile));
  }

  end_tokens_ = token_ids(own.get("eos_token_id", nullptr));
  suppressed_tokens_ = token_ids(own.get("suppress_tokens", nullptr));
  for (const nlohmann::json& text : own.get("stop_strings", nullptr)) {
    if (!text.is_string() || text.get<std::string>().empty())
      own.refuse("stop_strings", "a string, or a list of strings");
    stop_strings_.push_back(text.get<std::string>());
  }

  for (const auto& [name, is_set] : {std::pair("--top-k", options.top_k.has_value()),
                                     {"--top-p", options.top_p.has_value()},
                                     {"--seed", options.seed.has_value()}}) {
    if (is_set && temperature_ == 0)
      notices_.push_back(
          fmt::format("{} has no effect, because a temperature of 0 always takes the likeliest token", name));
  }
  const auto unused = own.unknown({"_from_model_config", "transformers_version", "bos_token_id", "pad_token_id",
                                   "use_cache", "cache_implementation", "output_attentions", "output_hidden_states"});
  if (!unused.empty())
    notices_.push_back(
        fmt::format("generate does not follow these settings of {}: {}", kGenerationFile, fmt::join(unused, ", ")));
}

int32_t Sampler::draw(const at::Tensor& logits, std::span<const int32_t> tokens) {
  if (repetition_penalty_ != 1) {
    const at::Tensor seen = at::tensor(at::ArrayRef(tokens.data(), tokens.size()), at::kLong);
    const at::Tensor before = logits.index_select(0, seen);
    logits.index_copy_(0, seen, at::where(before < 0, before * repetition_penalty_, before / repetition_penalty_));
  }
  if (std::ssize(tokens) < least_length_) forbid(logits, end_tokens_);
  forbid(logits, suppressed_tokens_);
  if (temperature_ == 0) return logits.argmax().item<int32_t>();

  const auto [best, ids] = logits.topk(top_k_ > 0 ? std::min(top_k_, logits.numel()) : logits.numel());
  const at::Tensor chances = ((best - best[0]).to(at::kDouble) / temperature_).softmax(0);
  const at::Tensor nucleus = chances.masked_fill(chances.cumsum(0) - chances >= top_p_, 0);
  nucleus[0] = chances[0];
  return ids[nucleus.multinomial(1, false, generator_).item<int64_t>()].item<int32_t>();
}

bool Sampler::is_end(int64_t token) const { return std::ranges::count(end_tokens_, token) > 0; }

bool Sampler::reaches_stop_string(std::string_view text, size_t fresh) const {
  return std::ranges::any_of(stop_strings_, [&](const std::string& stop) {
    const size_t tail = std::min(text.size(), fresh + stop.size() - 1);
    return text.substr(text.size() - tail).find(stop) != std::string_view::npos;
  });
}

}  // namespace braid::train
