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

  explicit Splitter(const nlohmann::json& pre_tokenizer);

  /// `text` must be valid UTF-8 if there are patterns.
  void split(std::string_view text, const Sink& sink) const { split_from(0, text, sink); }

  bool has_patterns() const;
  bool adds_spaces() const;

 private:
  class Pattern;
  struct Step {
    std::shared_ptr<Pattern> pattern;  // Each match is a piece, and so is each gap. Null for no cuts.
    bool add_space = false;
  };

  void add_steps(const nlohmann::json& pre_tokenizer);
  void split_from(size_t step, std::string_view text, const Sink& sink) const;

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

}  // namespace braid::detail
