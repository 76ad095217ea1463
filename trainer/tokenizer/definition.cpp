#include "tokenizer/definition.h"

#include <braid/error.h>

#include "support/unicode.h"

#include <algorithm>
#include <map>

namespace braid::detail {
namespace {

void append_steps(const nlohmann::json& step, std::vector<nlohmann::json>& steps) {
  if (step.is_null()) return;
  if (step.at("type") != "Sequence") return steps.push_back(step);
  for (const char* key : {"normalizers", "pretokenizers", "processors", "decoders"}) {
    for (const nlohmann::json& part : step.value(key, nlohmann::json::array())) append_steps(part, steps);
  }
}

/// Where a vocabulary has `content`. A Unigram model's is a list of pieces with their scores.
nlohmann::json id_in(const nlohmann::json& vocabulary, const std::string& content) {
  if (vocabulary.is_object()) return vocabulary.value(content, nlohmann::json());
  const auto piece = std::ranges::find_if(
      vocabulary, [&](const nlohmann::json& entry) { return entry.at(0).get_ref<const std::string&>() == content; });
  return piece == vocabulary.end() ? nlohmann::json() : nlohmann::json(piece - vocabulary.begin());
}

std::string content_of(const nlohmann::json& definition, int32_t id) {
  for (const nlohmann::json& token : added_tokens_of(definition)) {
    if (token["id"] == id) return token["content"];
  }
  const nlohmann::json& vocabulary = definition.at("model").at("vocab");
  const auto entry = std::ranges::find(vocabulary, nlohmann::json(id));
  if (entry == vocabulary.end()) throw UsageError("the tokenizer has no token {}", id);
  return entry.key();
}

}  // namespace

int32_t token_number(const nlohmann::json& json) {
  if (json.is_number_integer() && json >= 0 && json <= kLargestToken) return json.get<int32_t>();
  throw UsageError("{} is not the number of a token, from 0 to {}", json.dump(), kLargestToken);
}

std::vector<nlohmann::json> steps_of(const nlohmann::json& definition, const char* key) {
  std::vector<nlohmann::json> steps;
  append_steps(definition.value(key, nlohmann::json()), steps);
  return steps;
}

void refuse_choice(std::string_view setting, std::string_view value, std::string_view choices) {
  throw UsageError("its {} is {}, and braid has only {}", setting, value, choices);
}

std::string character_of(const nlohmann::json& step, const char* key) {
  std::string value = step.at(key);
  if (!value.empty() && first_character(value).bytes == value.size()) return value;
  throw UsageError("its {} has {} = {}, which is not one character", step.value("type", ""), key, step[key].dump());
}

PrependScheme prepend_scheme_of(const nlohmann::json& metaspace) {
  const bool adds_none = metaspace.value("add_prefix_space", nlohmann::json()) == false;
  const std::string scheme = metaspace.value("prepend_scheme", adds_none ? "never" : "always");
  if (scheme == "never") return PrependScheme::Never;
  if (scheme != "always" && scheme != "first")
    refuse_choice("Metaspace's prepend_scheme", scheme, "always, first and never");
  if (adds_none) throw UsageError("its Metaspace has add_prefix_space = false, but the prepend_scheme {}", scheme);
  return scheme == "first" ? PrependScheme::First : PrependScheme::Always;
}

nlohmann::json added_tokens_of(const nlohmann::json& definition) {
  const nlohmann::json& model = definition.at("model");
  const nlohmann::json none = nlohmann::json::object();
  const nlohmann::json& vocabulary = model.contains("vocab") ? model["vocab"] : none;
  auto next = static_cast<int32_t>(vocabulary.size());
  std::map<std::string, int32_t> ids;
  std::map<int32_t, nlohmann::json> tokens;
  for (const nlohmann::json& token : definition.value("added_tokens", nlohmann::json::array())) {
    const std::string content = token.at("content");
    if (content.empty()) continue;
    const auto [place, is_new] = ids.try_emplace(content, next);
    if (const auto known = is_new ? id_in(vocabulary, content) : nullptr; !known.is_null())
      place->second = token_number(known);
    next = std::max(next, place->second + 1);
    nlohmann::json& entry = tokens[place->second] = {{"id", place->second}, {"content", content}};
    for (const char* flag : {"single_word", "lstrip", "rstrip", "normalized", "special"})
      entry[flag] = token.value(flag, false);
  }
  nlohmann::json list = nlohmann::json::array();
  for (auto& [id, token] : tokens) list.push_back(std::move(token));
  return list;
}

Frame frame_of(const nlohmann::json& definition) {
  Frame frame;
  for (const nlohmann::json& step : steps_of(definition, "post_processor")) {
    if (step.at("type") != "TemplateProcessing") continue;
    std::vector<int32_t> prefix;
    std::vector<int32_t>* side = &prefix;
    for (const nlohmann::json& piece : step.at("single")) {
      if (piece.contains("Sequence")) {
        side = &frame.suffix;
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const nlohmann::json& id : step.at("special_tokens").at(name).at("ids")) side->push_back(token_number(id));
    }
    frame.prefix.insert(frame.prefix.begin(), prefix.begin(), prefix.end());
  }
  return frame;
}

void set_frame(nlohmann::json& definition, const Frame& frame) {
  nlohmann::json processor = {{"type", "TemplateProcessing"}, {"special_tokens", nlohmann::json::object()}};
  const auto add_tokens = [&](const std::vector<int32_t>& ids, int type) {
    for (const int32_t id : ids) {
      const std::string content = content_of(definition, id);
      processor["special_tokens"][content] = {{"id", content}, {"ids", {id}}, {"tokens", {content}}};
      processor["pair"].push_back({{"SpecialToken", {{"id", content}, {"type_id", type}}}});
    }
  };
  for (const int type : {0, 1}) {
    add_tokens(frame.prefix, type);
    processor["pair"].push_back({{"Sequence", {{"id", type == 0 ? "A" : "B"}, {"type_id", type}}}});
    add_tokens(frame.suffix, type);
    if (type == 0) processor["single"] = nlohmann::json(processor["pair"]);
  }
  definition["post_processor"] = processor;
}

nlohmann::json byte_level_definition(nlohmann::json vocabulary, nlohmann::json merges, bool use_regex) {
  const nlohmann::json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", use_regex}};
  return {{"version", "1.0"},
          {"added_tokens", nlohmann::json::array()},
          {"normalizer", nullptr},
          {"pre_tokenizer", byte_level},
          {"post_processor", nullptr},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", std::move(vocabulary)}, {"merges", std::move(merges)}}}};
}

}  // namespace braid::detail
