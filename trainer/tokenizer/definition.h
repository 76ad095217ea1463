#pragma once

// The parts of a tokenizer.json, its "definition", that mean the same whatever its model is. These calls throw
// nlohmann's exceptions for JSON of another form.

#include <nlohmann/json.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

/// The largest token that a tokenizer may have.
inline constexpr int32_t kLargestToken = (1 << 24) - 1;

/// Throws a UsageError unless `json` is a token's number.
int32_t token_number(const nlohmann::json& json);

/// The steps of the normalizer, pre_tokenizer, post_processor or decoder that `key` names, without their Sequences.
std::vector<nlohmann::json> steps_of(const nlohmann::json& definition, const char* key);

/// Throws the UsageError for a `setting` whose `value` is none of the `choices`.
[[noreturn]] void refuse_choice(std::string_view setting, std::string_view value, std::string_view choices);

/// A setting of a step that must be one character. Throws a UsageError if it is not.
std::string character_of(const nlohmann::json& step, const char* key);

/// Before which pieces a Metaspace step puts its replacement. Older files say it with `add_prefix_space`.
enum class PrependScheme : uint8_t { Always, First, Never };
PrependScheme prepend_scheme_of(const nlohmann::json& metaspace);

/// The `added_tokens` in order of id, with every field filled in. The ids are those of the `tokenizers` package, which
/// ignores the stated ones: a token has its id in the vocabulary, or else the next free one. Of two entries with the
/// same content, the later gives the flags.
nlohmann::json added_tokens_of(const nlohmann::json& definition);

/// The tokens that the TemplateProcessing steps of the post-processor put around a text.
struct Frame {
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
};
Frame frame_of(const nlohmann::json& definition);

/// Replaces the post-processor by one that adds `frame`, whose tokens must be in the definition.
void set_frame(nlohmann::json& definition, const Frame& frame);

/// A byte-level BPE without added tokens. `use_regex` is whether it cuts words as GPT-2 does.
nlohmann::json byte_level_definition(nlohmann::json vocabulary, nlohmann::json merges, bool use_regex);

}  // namespace braid::detail
