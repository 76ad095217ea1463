#include "hub/end_tokens.h"

#include "chat/chat.h"

#include <algorithm>

namespace braid::train {
namespace {

constexpr const char* kEndIds = "eos_token_id";
constexpr const char* kBeginId = "bos_token_id";
constexpr const char* kPaddingId = "pad_token_id";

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
  for (const char* key : {kBeginId, kEndIds, kPaddingId, "do_sample", "temperature", "top_k", "top_p",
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

void forget_replaced_tokens(Model& model, const TokenizerFiles& replacement, bool keeps_padding) {
  std::vector<nlohmann::json*> settings;
  for (const std::string& file : {std::string(), fmt::format("/{}", kGenerationSettings)}) {
    for (const char* key : {kBeginId, kEndIds, kPaddingId}) {
      const nlohmann::json::json_pointer place(fmt::format("{}/{}", file, key));
      if (keeps_padding && key == kPaddingId) continue;
      if (model.settings.contains(place) && !model.settings[place].is_null())
        settings.push_back(&model.settings[place]);
    }
  }
  if (settings.empty()) return;
  const std::optional<Tokenizer> before = if_runnable(model.tokenizer);
  const std::optional<Tokenizer> after = if_runnable(replacement);
  // Weights that come without a tokenizer are taken to be made for the job's.
  if (!after || (!before && !model.folder.empty())) return;
  const auto is_stale = [&](int64_t id) {
    return before ? before->spelling(id) != after->spelling(id) : !after->is_added(id);
  };
  for (nlohmann::json* setting : settings) {
    if (std::vector<int64_t> ids = token_ids(*setting); std::erase_if(ids, is_stale) > 0)
      *setting = ids_as_setting(ids);
  }
  if (const auto begin = after->begin_of_text(); begin && model.folder.empty()) model.settings[kBeginId] = *begin;
  if (!model.decoder.padding_token || !model.settings[kPaddingId].is_null()) return;
  model.decoder.padding_token.reset();
  model.adjustable[kPaddingId] = nullptr;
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

Model open_trained_model(const std::filesystem::path& source) {
  Model model = open_model(source);
  if (!model.folder_is_checkpoint) return model;
  if (model.trained_on_chats) model.tokenizer = chat::with_end_of_turn(std::move(model.tokenizer));
  if (const std::optional<Tokenizer> tokenizer = if_runnable(model.tokenizer)) name_end_token(model, *tokenizer);
  return model;
}

}  // namespace braid::train
