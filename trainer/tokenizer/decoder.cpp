#include "tokenizer/decoder.h"

#include "support/json.h"
#include "tokenizer/definition.h"
#include "tokenizer/piece.h"
#include "tokenizer/unicode.h"

namespace braid::detail {
namespace {

using Spellings = Decoder::Spellings;

void replace_all(std::string& text, const Pattern& pattern, std::string_view content) {
  EditedPiece piece({text});
  piece.replace(pattern, content);
  text = piece.view().text;
}

Decoder::Step byte_level_decoder() {
  return [bytes = std::string()](Spellings& spellings, bool is_last) mutable {
    for (const std::string& spelling : spellings) bytes += spelled_bytes(spelling).value_or(spelling);
    spellings = {take_characters(bytes, is_last)};
  };
}

// A run of fallback tokens is text only if all of it is UTF-8. Otherwise each of its bytes becomes U+FFFD.
Decoder::Step byte_fallback_decoder() {
  return [run = std::string()](Spellings& spellings, bool is_last) mutable {
    Spellings result;
    const auto end_run = [&] {
      if (first_invalid_utf8(run)) {
        result.insert(result.end(), run.size(), std::string(kReplacementCharacter));
      } else if (!run.empty()) {
        result.push_back(run);
      }
      run.clear();
    };
    for (std::string& spelling : spellings) {
      if (const std::optional<char> byte = fallback_byte(spelling)) {
        run += *byte;
      } else {
        end_run();
        result.push_back(std::move(spelling));
      }
    }
    if (is_last) end_run();
    spellings = std::move(result);
  };
}

Decoder::Step metaspace_decoder(const nlohmann::json& step) {
  return [replacement = Pattern::literal(character_of(step, "replacement")),
          drops = prepend_scheme_of(step) != PrependScheme::Never](Spellings& spellings, bool /*is_last*/) mutable {
    for (std::string& spelling : spellings) replace_all(spelling, replacement, std::exchange(drops, false) ? "" : " ");
  };
}

/// If the spellings are `fragments` of one, the step's `stop` must be 0.
Decoder::Step strip_decoder(const nlohmann::json& step, bool fragments) {
  const size_t start = whole_number(step.at("start"));
  const size_t stop = whole_number(step.at("stop"));
  return [content = character_of(step, "content"), start, stop, fragments, to_strip = start](Spellings& spellings,
                                                                                             bool /*is_last*/) mutable {
    for (std::string& spelling : spellings) {
      if (!fragments) to_strip = start;
      for (; to_strip > 0 && spelling.starts_with(content); --to_strip) spelling.erase(0, content.size());
      if (!spelling.empty()) to_strip = 0;
      for (size_t i = 0; i < stop && spelling.ends_with(content); ++i) spelling.erase(spelling.size() - content.size());
    }
  };
}

// The suffix that ends a word becomes a space, except in the last spelling.
Decoder::Step suffix_decoder(const nlohmann::json& step) {
  return
      [suffix = Pattern::literal(step.at("suffix")), held = Spellings()](Spellings& spellings, bool is_last) mutable {
        spellings.insert(spellings.begin(), held.begin(), held.end());
        if (spellings.empty()) return;
        held = {spellings.back()};
        for (std::string& spelling : spellings)
          replace_all(spelling, suffix, &spelling == &spellings.back() ? "" : " ");
        if (!is_last) spellings.pop_back();
      };
}

}  // namespace

Decoder::Decoder(const std::vector<nlohmann::json>& steps) {
  for (const nlohmann::json& step : steps) add_step(step);
}

void Decoder::add_step(const nlohmann::json& step) {
  const std::string type = step.at("type");
  if (type == "Fuse") {
    steps_.emplace_back([](Spellings&, bool) {});
    is_fused_ = true;
  } else if (type == "ByteLevel") {
    unfuse();
    steps_.push_back(byte_level_decoder());
    is_fused_ = true;
  } else if (type == "Replace") {
    const Pattern pattern = Pattern::of_step(step);
    if (!pattern.matches_characters()) unfuse();
    steps_.emplace_back([pattern, content = step.at("content").get<std::string>()](Spellings& spellings, bool) {
      for (std::string& spelling : spellings) replace_all(spelling, pattern, content);
    });
  } else if (type == "Strip") {
    if (step.at("stop") != 0) unfuse();
    steps_.push_back(strip_decoder(step, is_fused_));
  } else if (type == "ByteFallback") {
    unfuse();
    steps_.push_back(byte_fallback_decoder());
  } else if (type == "Metaspace") {
    unfuse();
    steps_.push_back(metaspace_decoder(step));
  } else if (type == "BPEDecoder") {
    unfuse();
    steps_.push_back(suffix_decoder(step));
  } else {
    refuse_choice("decoder", type, "ByteLevel, ByteFallback, Metaspace, Replace, Fuse, Strip and BPEDecoder");
  }
}

/// Before a step that needs whole spellings: holds fragments back, and joins them after the last.
void Decoder::unfuse() {
  if (!std::exchange(is_fused_, false)) return;
  steps_.emplace_back([whole = std::string()](Spellings& fragments, bool is_last) mutable {
    for (const std::string& fragment : fragments) whole += fragment;
    fragments = is_last ? Spellings{whole} : Spellings();
  });
}

std::string Decoder::add(Spellings spellings, bool is_last) {
  for (Step& step : steps_) step(spellings, is_last);
  for (const std::string& spelling : spellings) unfinished_ += spelling;
  return take_characters(unfinished_, is_last);
}

}  // namespace braid::detail
