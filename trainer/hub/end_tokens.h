#pragma once

// The ids of the tokens that begin and end a text, in a model's config.json and generation_config.json.

#include "hub/model.h"
#include "tokenizer/tokenizer.h"

namespace braid::train {

/// Returns the model's generation_config.json, or what transformers takes from config.json if there is no such file.
nlohmann::json generation_settings(const Model& model);

/// Returns the ids in an `eos_token_id`, which is null, a number or a list.
std::vector<int64_t> token_ids(const nlohmann::json& setting);

/// For a model that is about to be trained with another tokenizer than its own: removes the ids of its begin, end and
/// padding tokens that stand for other tokens in `replacement`. A model from scratch keeps the ids of added tokens.
void forget_replaced_tokens(Model& model, const TokenizerFiles& replacement, bool keeps_padding);

/// For a model that has been trained on the documents of `tokenizer`: makes both files name the token that ends those
/// documents, and any missing `bos_token_id`. Generation still stops at the end tokens that the model had before.
void name_end_token(Model& model, const Tokenizer& tokenizer);

/// `open_model`, for an export or for generating. The model of a run names the token that ended its documents, or after
/// training on chats the token that ends a turn.
Model open_trained_model(const std::filesystem::path& source);

}  // namespace braid::train
