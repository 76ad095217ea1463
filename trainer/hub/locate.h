#pragma once

// From what a user gives for a model or a tokenizer, which is a path or a name on the Hugging Face hub, to a path. This
// header has no LibTorch in it.

#include "config/config.h"
#include "download/fetch.h"

#include <filesystem>
#include <string>

namespace braid::train {

/// Whether `source` stands for a model on the hub: it has the form of a name, and no file or folder has it.
bool is_on_hub(const std::filesystem::path& source);

/// The folder of the model that `request` names. Before it downloads more than config.json, it throws a UsageError if
/// braid cannot run the model with the keys of `config`.
std::filesystem::path fetch_model(download::Request request, const Config& config = {});

/// The folder of the tokenizer that `request` names. Throws a UsageError if the model has no tokenizer.
std::filesystem::path fetch_tokenizer(download::Request request);

/// For the arguments of a command. Each returns `source` itself, unless that is on the hub. `revision` is the value of
/// `--revision`, which is refused for a path.
std::filesystem::path locate_model(const std::filesystem::path& source, const std::string& revision);
std::filesystem::path locate_tokenizer(const std::filesystem::path& source);

}  // namespace braid::train
