#pragma once

#include <string>

namespace braid::train {

/// Whether `text` has the form of a model's name on the Hugging Face hub: `name` or `owner/name`. A text
/// that ends as the name of a tokenizer's or a model's file does is taken for a path.
bool is_hub_name(const std::string& text);

}  // namespace braid::train
