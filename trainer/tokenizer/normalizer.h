#pragma once

#include "tokenizer/piece.h"

#include <nlohmann/json.hpp>

#include <functional>
#include <vector>

namespace braid::detail {

/// Rewrites text before it is cut into words: the `normalizer` of a tokenizer.json.
class Normalizer {
 public:
  /// Throws a UsageError for a step that braid does not have.
  explicit Normalizer(const std::vector<nlohmann::json>& steps);

  bool empty() const { return steps_.empty(); }
  /// The text must be valid UTF-8 if there are steps.
  EditedPiece apply(const Piece& piece) const;

  /// Whether what becomes of a character depends only on its neighbours and their combining marks.
  bool is_local() const { return is_local_; }

 private:
  using Step = std::function<void(EditedPiece&)>;
  Step make_step(const nlohmann::json& step);

  std::vector<Step> steps_;
  bool is_local_ = true;
};

}  // namespace braid::detail
