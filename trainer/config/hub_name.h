#pragma once

#include <string>

namespace braid::train {

/// Whether `text` has the form of a model's name on the Hugging Face hub: `name` or `owner/name`.
bool is_hub_name(const std::string& text);

}  // namespace braid::train
