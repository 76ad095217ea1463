#include "support/checksum.h"
#include "support/json.h"
#include "tokenizer/companions.h"

namespace braid {
namespace {

/// `component` without what is switched off, which files either spell out or leave out, and without its offsets.
nlohmann::json essentials(nlohmann::json component) {
  component.erase("trim_offsets");
  std::erase_if(component.get_ref<nlohmann::json::object_t&>(), [](const auto& item) {
    return item.second.is_null() || item.second == nlohmann::json(false) || item.second == "" ||
           (item.first == "dropout" && item.second == 0);
  });
  return component;
}

nlohmann::json canonical_definition(nlohmann::json definition, bool splits_special_tokens) {
  const detail::Frame frame = detail::frame_of(definition);
  nlohmann::json canonical = {{"prefix", frame.prefix}, {"suffix", frame.suffix}};
  for (nlohmann::json& token : detail::added_tokens_of(definition)) {
    if (!splits_special_tokens) token.erase("special");
    canonical["added_tokens"].push_back(essentials(token));
  }
  for (const char* key : {"normalizer", "pre_tokenizer", "post_processor"}) {
    for (nlohmann::json& step : detail::steps_of(definition, key)) {
      const bool is_byte_level = step.at("type") == "ByteLevel";
      if (key == std::string_view("post_processor") && (is_byte_level || step["type"] == "TemplateProcessing"))
        continue;
      if (is_byte_level) step.emplace("use_regex", true);
      canonical[key].push_back(essentials(step));
    }
  }
  nlohmann::json& model = definition.at("model");
  if (model.contains("merges")) {
    model.emplace("type", "BPE");
    for (nlohmann::json& merge : model["merges"]) {
      if (merge.is_array()) merge = merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>();
    }
  }
  canonical["model"] = essentials(std::move(model));
  return canonical;
}

}  // namespace

std::string tokenizer_digest(const TokenizerFiles& files) {
  if (files.empty()) return "";
  if (!files.contains(kTokenizerFile)) return detail::checksum(to_json(files));
  return detail::checksum(detail::naming_file(kTokenizerFile, [&] {
    return canonical_definition(detail::parse_json_object(files.at(kTokenizerFile), kTokenizerFile),
                                detail::splits_special_tokens(files))
        .dump();
  }));
}

}  // namespace braid
