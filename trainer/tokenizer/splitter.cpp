#include "tokenizer/splitter.h"

#include <braid/error.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <optional>

namespace braid::detail {
namespace {

// What the ByteLevel pre-tokenizer is defined to use: contractions, then words, numbers and symbols, each with the
// space before it, then white space less its last character.
constexpr const char* kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Llama 3's pattern takes up to three digits at once, and Qwen 2's takes one.
bool is_word_pattern(const std::string& pattern) {
  const std::string before = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})";
  const std::string after = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  return pattern == kByteLevelPattern || pattern == before + "{1,3}" + after || pattern == before + after;
}

// PCRE2's \s takes in U+180E, which Unicode, and so the `tokenizers` package, does not count as white space.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string result;
  for (size_t at = 0; at < pattern.size();) {
    const std::string_view unit = pattern.substr(at, pattern[at] == '\\' ? 2 : 1);
    result += unit == R"(\s)" ? R"(\p{White_Space})" : unit == R"(\S)" ? R"(\P{White_Space})" : unit;
    at += unit.size();
  }
  return result;
}

std::string pcre2_reason(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

class Splitter::Pattern {
 public:
  explicit Pattern(const std::string& source, bool literal = false) {
    const std::string text = literal ? source : with_unicode_spaces(source);
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                              PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE), &error, &offset,
                              nullptr));
    if (!code_) throw UsageError("its pattern {} cannot be compiled: {}", source, pcre2_reason(error));
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where it is not to be had, matching is only slower.
  }

  /// The first match from `start` on that is not empty.
  std::optional<std::string_view> find(std::string_view text, size_t start) const {
    const int found = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
                                  PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match_.get(), nullptr);
    if (found == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (found < 0) throw Error("the tokenizer's pattern failed on this text: {}", pcre2_reason(found));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match_.get());
    return text.substr(bounds[0], bounds[1] - bounds[0]);
  }

 private:
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code_{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match_{pcre2_match_data_create(1, nullptr),
                                                                        pcre2_match_data_free};
};

Splitter::Splitter(const std::vector<nlohmann::json>& steps) {
  for (const nlohmann::json& step : steps) add_step(step);
  if (!byte_level_) throw UsageError("it has no ByteLevel pre_tokenizer, and braid has only byte-level BPE");
}

void Splitter::add_step(const nlohmann::json& pre_tokenizer) {
  const std::string type = pre_tokenizer.at("type");
  if (byte_level_)
    throw UsageError("its pre_tokenizer {} comes after ByteLevel, which braid has only as the last", type);
  if (type == "ByteLevel") {
    byte_level_ = true;
    has_word_pattern_ |= pre_tokenizer.value("use_regex", true);
    steps_.push_back({pre_tokenizer.value("use_regex", true) ? std::make_shared<Pattern>(kByteLevelPattern) : nullptr,
                      pre_tokenizer.value("add_prefix_space", false)});
  } else if (type == "Digits") {
    steps_.push_back(
        {std::make_shared<Pattern>(pre_tokenizer.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "Split") {
    if (pre_tokenizer.at("behavior") != "Isolated") {
      throw UsageError("its pre_tokenizer Split has the behavior {}, and braid has only Isolated",
                       pre_tokenizer.at("behavior").dump());
    }
    const bool literal = pre_tokenizer.at("pattern").contains("String");
    const std::string pattern = pre_tokenizer.at("pattern").at(literal ? "String" : "Regex");
    (!literal && is_word_pattern(pattern) ? has_word_pattern_ : has_other_pattern_) = true;
    steps_.push_back({std::make_shared<Pattern>(pattern, literal)});
  } else {
    throw UsageError("its pre_tokenizer is {}, and braid has only ByteLevel, Split and Digits", type);
  }
}

bool Splitter::has_patterns() const {
  return std::ranges::any_of(steps_, [](const Step& step) { return step.pattern != nullptr; });
}

bool Splitter::adds_spaces() const { return std::ranges::any_of(steps_, &Step::add_space); }

void Splitter::split_from(size_t step, std::string_view text, const Sink& sink) const {
  if (text.empty()) return;
  if (step == steps_.size()) return sink(text);
  const auto& [pattern, add_space] = steps_[step];
  const std::string spaced = add_space && text.front() != ' ' ? " " + std::string(text) : "";
  if (!spaced.empty()) text = spaced;

  size_t done = 0;
  while (const auto match = pattern && done < text.size() ? pattern->find(text, done) : std::nullopt) {
    const auto start = static_cast<size_t>(match->data() - text.data());
    split_from(step + 1, text.substr(done, start - done), sink);
    split_from(step + 1, *match, sink);
    done = start + match->size();
  }
  split_from(step + 1, text.substr(done), sink);
}

}  // namespace braid::detail
