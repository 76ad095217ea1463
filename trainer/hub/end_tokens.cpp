#include "hub/end_tokens.h"

#include <algorithm>

namespace braid::train {
namespace {

constexpr const char* kEndIds = "eos_token_id";
constexpr const char* kBeginId = "bos_token_id";

/// Returns nothing for a tokenizer that braid cannot run, whose model is trained on token files.
std::optional<Tokenizer> if_runnable(const TokenizerFiles& files) {
  if (!files.contains(kTokenizerFile)) return std::nullopt;
  try {
    return Tokenizer(files);
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

nlohmann::json ids_as_setting(const std::vector<int64_t>& ids) {
  if (ids.size() > 1) return ids;
  return ids.empty() ? nlohmann::json() : nlohmann::json(ids.front());
}

}  // namespace

nlohmann::json generation_settings(const Model& model) {
  nlohmann::json generation = model.settings.value(kGenerationSettings, nlohmann::json());
  if (generation.is_object()) return generation;
  generation = nlohmann::json::object();
  for (const char* key : {kBeginId, kEndIds, "pad_token_id", "do_sample", "temperature", "top_k", "top_p",
                          "repetition_penalty", "max_length", "min_length", "suppress_tokens"}) {
    if (!model.settings.value(key, nlohmann::json()).is_null()) generation[key] = model.settings[key];
  }
  return generation;
}

std::vector<int64_t> token_ids(const nlohmann::json& setting) {
  std::vector<int64_t> ids;
  for (const nlohmann::json& id : setting) {
    if (id.is_number_integer()) ids.push_back(id.get<int64_t>());
  }
  return ids;
}

void forget_replaced_tokens(Model& model, const TokenizerFiles& replacement) {
  const std::optional<Tokenizer> before = if_runnable(model.tokenizer);
  const std::optional<Tokenizer> after = if_runnable(replacement);
  if (!before || !after) return;
  const auto forget_in = [&](nlohmann::json& settings) {
    for (const char* key : {kBeginId, kEndIds}) {
      if (!settings.contains(key)) continue;
      std::vector<int64_t> ids = token_ids(settings[key]);
      if (std::erase_if(ids, [&](int64_t id) { return before->spelling(id) != after->spelling(id); }) > 0)
        settings[key] = ids_as_setting(ids);
    }
  };
  forget_in(model.settings);
  if (model.settings.contains(kGenerationSettings)) forget_in(model.settings[kGenerationSettings]);
}

void name_end_token(Model& model, const Tokenizer& tokenizer) {
  nlohmann::json& settings = model.settings;
  nlohmann::json generation = generation_settings(model);
  const auto has_row = [&](std::optional<int32_t> token) { return token && *token < model.vocabulary; };
  if (const auto begin = tokenizer.begin_of_text(); has_row(begin) && settings[kBeginId].is_null())
    settings[kBeginId] = generation[kBeginId] = *begin;
  if (const auto end = tokenizer.end_of_text(); has_row(end)) {
    // llama.cpp takes only a single id from config.json.
    if (std::ranges::count(token_ids(settings[kEndIds]), *end) == 0) settings[kEndIds] = *end;
    if (std::vector<int64_t> ids = token_ids(generation[kEndIds]); std::ranges::count(ids, *end) == 0) {
      ids.insert(ids.begin(), *end);
      generation[kEndIds] = ids_as_setting(ids);
      // With this mark, transformers 4 may replace the file's settings by those of config.json.
      generation.erase("_from_model_config");
    }
  }
  if (!generation.empty()) settings[kGenerationSettings] = std::move(generation);
}

void name_end_token(Model& model) {
  if (const std::optional<Tokenizer> tokenizer = if_runnable(model.tokenizer)) name_end_token(model, *tokenizer);
}

}  // namespace braid::train
