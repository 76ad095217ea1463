#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

/// Cuts text into words: the `pre_tokenizer` of a tokenizer.json.
class Splitter {
 public:
  using Sink = std::function<void(std::string_view word)>;

  explicit Splitter(const std::vector<nlohmann::json>& steps);

  /// `text` must be valid UTF-8 if there are patterns.
  void split(std::string_view text, const Sink& sink) const { split_from(0, text, sink); }

  bool has_patterns() const;
  bool adds_spaces() const;
  /// Whether it has the pattern of GPT-2, Llama 3 or Qwen 2, and otherwise only cuts out digits. A word then ends
  /// before a space between two letters, and after a line end that stands alone before a letter, whatever is around
  /// them.
  bool cuts_usual_words() const { return has_word_pattern_ && !has_other_pattern_; }

 private:
  class Pattern;
  struct Step {
    std::shared_ptr<Pattern> pattern;  // Each match is a piece, and so is each gap. Null for no cuts.
    bool add_space = false;
  };

  void add_step(const nlohmann::json& pre_tokenizer);
  void split_from(size_t step, std::string_view text, const Sink& sink) const;

  std::vector<Step> steps_;
  bool byte_level_ = false;
  bool has_word_pattern_ = false;
  bool has_other_pattern_ = false;
};

}  // namespace braid::detail
