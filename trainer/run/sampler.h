#pragma once

#include "run/commands.h"

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <nlohmann/json.hpp>

#include <span>
#include <string>
#include <vector>

namespace braid::train {

/// Chooses the tokens of one continuation, and says where it ends, as transformers' `generate` does.
class Sampler {
 public:
  /// Each of the `options` that is set replaces its like in `settings`, which is a generation_config.json. Throws a
  /// UsageError that names a setting that is unfit.
  Sampler(const nlohmann::json& settings, const GenerateOptions& options, int64_t prompt_length);

  /// What the user should be told about options and settings that have no effect.
  const std::vector<std::string>& notices() const { return notices_; }

  /// Whether a sequence of this length, with the prompt, may have one more token.
  bool has_room(int64_t length) const { return length < most_length_; }
  /// Returns the token that follows `tokens`, from the model's float32 `logits`, which it may change.
  int32_t draw(const at::Tensor& logits, std::span<const int32_t> tokens);
  bool is_end(int64_t token) const;
  /// Whether one of the `stop_strings` ends within the last `fresh` bytes of `text`.
  bool reaches_stop_string(std::string_view text, size_t fresh) const;

 private:
  double temperature_;
  int64_t top_k_;
  double top_p_;
  double repetition_penalty_;
  int64_t least_length_;
  int64_t most_length_;
  std::vector<int64_t> end_tokens_;
  std::vector<int64_t> suppressed_tokens_;
  std::vector<std::string> stop_strings_;
  at::Generator generator_;
  std::vector<std::string> notices_;
};

}  // namespace braid::train
