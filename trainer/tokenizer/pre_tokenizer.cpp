#include "tokenizer/pre_tokenizer.h"

#include "tokenizer/definition.h"
#include "tokenizer/unicode.h"
#include "tokenizer/word_patterns.h"

#include <algorithm>
#include <map>

namespace braid::detail {
namespace {

/// Whether two neighbours among the matches and gaps of a pattern stay in one piece, given which of them are matches.
using Joins = bool (*)(bool left, bool right);

Joins joining_rule(const std::string& behavior) {
  const std::map<std::string, Joins> rules = {
      {"Isolated", [](bool, bool) { return false; }},
      {"Removed", [](bool, bool) { return false; }},
      {"Contiguous", [](bool left, bool right) { return left == right; }},
      {"MergedWithPrevious", [](bool left, bool right) { return !left && right; }},
      {"MergedWithNext", [](bool left, bool right) { return left && !right; }}};
  if (rules.contains(behavior)) return rules.at(behavior);
  refuse_choice("pre_tokenizer's behavior", behavior,
                "Isolated, Removed, Contiguous, MergedWithPrevious and MergedWithNext");
}

/// The regular expression of a Split that makes each match a piece. Empty for any other step.
std::string isolated_regex(const nlohmann::json& step) {
  if (step.at("type") != "Split") return "";
  const bool keeps_only_matches = step.at("behavior") == "Removed" && step.value("invert", false);
  return step["behavior"] == "Isolated" || keeps_only_matches ? step.at("pattern").value("Regex", "") : "";
}

bool cuts_out_runs(const nlohmann::json& step) {
  return step.at("type") == "Digits" || (is_run_pattern(isolated_regex(step)) && step["behavior"] == "Isolated");
}

bool cuts_words(const nlohmann::json& step) {
  return step.at("type") == "ByteLevel" ? step.value("use_regex", true) : is_word_pattern(isolated_regex(step));
}

}  // namespace

PreTokenizer::PreTokenizer(const std::vector<nlohmann::json>& steps) {
  for (const nlohmann::json& step : steps) add_step(step, &step == &steps.back());
  const auto first_other = std::ranges::find_if_not(steps, cuts_out_runs);
  has_word_pattern_ = first_other != steps.end() && cuts_words(*first_other);
}

void PreTokenizer::add_step(const nlohmann::json& step, bool is_last) {
  const std::string type = step.at("type");
  if (type == "ByteLevel") {
    add_byte_level(step, is_last);
  } else if (type == "Metaspace") {
    add_metaspace(step);
  } else if (type == "Split") {
    add_split(Pattern::of_step(step), step.at("behavior"), step.value("invert", false));
  } else if (type == "Digits") {
    add_split(Pattern::characters(is_number), step.value("individual_digits", false) ? "Isolated" : "Contiguous");
  } else if (type == "Punctuation") {
    add_split(Pattern::characters(is_punctuation), step.value("behavior", "Isolated"));
  } else if (type == "CharDelimiterSplit") {
    add_split(Pattern::literal(character_of(step, "delimiter")), "Removed");
  } else if (type == "WhitespaceSplit" || type == "Whitespace" || type == "BertPreTokenizer") {
    add_split(Pattern::characters(is_white_space), "Removed");
    if (type == "Whitespace") add_split(Pattern::characters(is_word_character), "Contiguous");
    if (type == "BertPreTokenizer") add_split(Pattern::characters(is_punctuation), "Isolated");
  } else {
    refuse_choice("pre_tokenizer", type,
                  "ByteLevel, Metaspace, Split, Digits, Punctuation, CharDelimiterSplit, WhitespaceSplit, Whitespace "
                  "and BertPreTokenizer");
  }
}

void PreTokenizer::add_split(const Pattern& pattern, const std::string& behavior, bool invert) {
  reads_characters_ = true;
  is_local_ &= pattern.matches_characters();
  steps_.emplace_back([pattern, invert, joins = joining_rule(behavior), removes = behavior == "Removed"](
                          const Piece& piece, const PieceSink& next) {
    size_t start = 0;  // Of the piece that is growing.
    bool left = false;
    const auto end_piece = [&](size_t end) {
      if (end > start && !(removes && left)) next(piece.slice(start, end));
      start = end;
    };
    const auto visit = [&](size_t at, size_t /*end*/, bool is_match) {
      const bool right = is_match != invert;
      if (!joins(left, right)) end_piece(at);
      left = right;
    };
    pattern.scan(piece.text, std::cref(visit));
    end_piece(piece.text.size());
  });
}

void PreTokenizer::add_byte_level(const nlohmann::json& step, bool is_last) {
  if (step.value("add_prefix_space", false)) {
    adds_spaces_ = true;
    steps_.emplace_back([](const Piece& piece, const PieceSink& next) {
      EditedPiece spaced(piece);
      if (!piece.text.starts_with(' ')) spaced.prepend(" ");
      next(spaced.view());
    });
  }
  if (step.value("use_regex", true)) add_split(Pattern::regex(kGpt2Pattern), "Isolated");
  gives_bytes_ = is_last;
  if (is_last) return;
  steps_.emplace_back([](const Piece& piece, const PieceSink& next) {
    EditedPiece spelled(piece);
    spelled.transform(spell_bytes);
    next(spelled.view());
  });
}

void PreTokenizer::add_metaspace(const nlohmann::json& step) {
  const std::string replacement = character_of(step, "replacement");
  reads_characters_ = true;
  steps_.emplace_back([replacement, space = Pattern::literal(" "), scheme = prepend_scheme_of(step)](
                          const Piece& piece, const PieceSink& next) {
    EditedPiece edited(piece);
    edited.replace(space, replacement);
    const bool prepends =
        scheme == PrependScheme::Always || (scheme == PrependScheme::First && piece.leading_bytes > 0);
    if (prepends && !edited.view().text.starts_with(replacement)) edited.prepend(replacement);
    next(edited.view());
  });
  if (const auto split = step.value("split", nlohmann::json()); split.is_null() || split.get<bool>())
    add_split(Pattern::literal(replacement), "MergedWithNext");
}

size_t PreTokenizer::next_word_boundary(std::string_view text, size_t start) const {
  for (size_t at = start + 1; at < text.size(); ++at) {
    if (is_space_before_word(text, at) || (!adds_spaces_ && is_end_of_ascii_word(text, at))) return at;
  }
  return text.size();
}

void PreTokenizer::split_from(size_t step, const Piece& piece, const PieceSink& sink) const {
  if (piece.text.empty()) return;
  if (step == steps_.size()) return sink(piece);
  const auto next = [&](const Piece& part) { split_from(step + 1, part, sink); };
  steps_[step](piece, std::cref(next));
}

}  // namespace braid::detail
