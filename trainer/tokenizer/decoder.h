#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <string>
#include <vector>

namespace braid::detail {

/// Turns the spellings of one sequence of tokens into text, as they come: the `decoder` of a tokenizer.json. A copy
/// goes on from where its original was.
class Decoder {
 public:
  using Spellings = std::vector<std::string>;
  /// Rewrites the next spellings. It may hold some back, unless they are the last.
  using Step = std::function<void(Spellings& spellings, bool is_last)>;

  /// Throws a UsageError for a step that braid does not have. Without steps, the spellings are the bytes of the text.
  explicit Decoder(const std::vector<nlohmann::json>& steps);

  bool has_steps() const { return !steps_.empty(); }

  /// The further text that no later spelling can change.
  std::string add(Spellings spellings, bool is_last);

 private:
  void add_step(const nlohmann::json& step);
  void unfuse();

  std::vector<Step> steps_;
  bool is_fused_ = false;  // Whether the steps so far give fragments of one spelling.
  std::string unfinished_;
};

}  // namespace braid::detail
