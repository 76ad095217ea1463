#include "config/lr_schedule.h"

#include <braid/error.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace braid::train {
namespace {

int64_t decay_length(const Config& config) {
  const auto& optimizer = config.optimizer;
  return optimizer.decay_steps > 0 ? optimizer.decay_steps
                                   : std::max<int64_t>(decay_end(config) - optimizer.warmup_steps, 1);
}

void check_decay_follows_warmup(const Config& config) {
  const auto& optimizer = config.optimizer;
  const int64_t warmup = optimizer.warmup_steps;
  const int64_t end = decay_end(config);
  if (optimizer.decay_end > 0 && end <= warmup) {
    throw UsageError(
        "optimizer.decay_end = {} is not after the warm-up, which ends at step optimizer.warmup_steps = {}; raise the "
        "first, or lower the second",
        end, warmup);
  }
  // The last step of warm-up and the first of decay both have the full rate, so they may be one step.
  if (optimizer.decay_steps > 0 && warmup + optimizer.decay_steps > end + std::min<int64_t>(warmup, 1)) {
    throw UsageError(
        "warm-up and decay overlap: optimizer.warmup_steps + optimizer.decay_steps = {0} + {1} = {2} steps, but {3} is "
        "{4}; shorten one of them, or raise {3}",
        warmup, optimizer.decay_steps, warmup + optimizer.decay_steps,
        optimizer.decay_end > 0 ? "optimizer.decay_end" : "training.steps", end);
  }
}

}  // namespace

int64_t decay_end(const Config& config) {
  return config.optimizer.decay_end > 0 ? config.optimizer.decay_end : config.training.steps;
}

double learning_rate(const Config& config, int64_t step) {
  const auto& optimizer = config.optimizer;
  const int64_t warmup = optimizer.warmup_steps;
  if (step <= warmup) return optimizer.lr * (static_cast<double>(step) / static_cast<double>(warmup));

  const int64_t length = decay_length(config);
  const double progress =
      std::clamp(static_cast<double>(step - 1 - decay_end(config) + length) / static_cast<double>(length), 0.0, 1.0);
  double fallen = 0;
  if (optimizer.decay == "linear") fallen = progress;
  if (optimizer.decay == "sqrt") fallen = std::sqrt(progress);
  if (optimizer.decay == "cosine") fallen = (1 - std::cos(std::numbers::pi * progress)) / 2;
  return optimizer.lr * (1 - (fallen * (1 - optimizer.min_lr_factor)));
}

Config with_explicit_decay(Config config) {
  auto& optimizer = config.optimizer;
  const bool decays = optimizer.decay != "constant";
  optimizer.decay_steps = decays ? decay_length(config) : 0;
  optimizer.decay_end = decays ? decay_end(config) : 0;
  if (!decays) optimizer.min_lr_factor = 0;
  for (const char* key : {"optimizer.decay_steps", "optimizer.decay_end"}) {
    decays ? static_cast<void>(config.given.insert(key)) : static_cast<void>(config.given.erase(key));
  }
  return config;
}

std::vector<std::string> check_lr_schedule(const Config& config) {
  const auto& optimizer = config.optimizer;
  std::vector<std::string> notices;
  if (optimizer.decay != "constant") {
    check_decay_follows_warmup(config);
    // It is no error, since a short trial of a long job does that.
    if (config.training.steps <= optimizer.warmup_steps) {
      notices.push_back(
          fmt::format("the learning rate never decays: training.steps = {} is within optimizer.warmup_steps = {}",
                      config.training.steps, optimizer.warmup_steps));
    }
    return notices;
  }
  for (const auto& [key, is_set] : {std::pair("optimizer.decay_steps", optimizer.decay_steps > 0),
                                    {"optimizer.decay_end", optimizer.decay_end > 0},
                                    {"optimizer.min_lr_factor", optimizer.min_lr_factor > 0}}) {
    if (!is_set) continue;
    if (!config.given.contains("optimizer.decay"))
      throw UsageError("{} needs a decay; set optimizer.decay to linear, cosine or sqrt, or remove it", key);
    notices.push_back(fmt::format("{} has no effect, since optimizer.decay is constant", key));
  }
  return notices;
}

}  // namespace braid::train
