#pragma once

// Models on the Hugging Face hub, by name. docs/hub.md describes the behaviour.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace braid::download {

/// The part of a model that a command reads. Each part includes the one before it.
enum class Need : uint8_t {
  Config,     ///< config.json.
  Tokenizer,  ///< The tokenizer's files and the chat templates.
  Weights,    ///< The safetensors files and generation_config.json.
};

struct Request {
  std::string name;  ///< `owner/name`, or `name`.
  Need need = Need::Weights;
  /// A branch, a tag or a commit. Empty for `main`.
  std::string revision;
  /// The commit that `revision` stands for, if another rank or an earlier start of the run has settled that.
  std::string commit;
  /// Called with config.json before any other file is downloaded. It throws to refuse the model.
  std::function<void(const std::filesystem::path& config)> check_config;
};

/// Returns the model's snapshot in the Hugging Face cache, which is a folder that is named after its commit. The hub is
/// asked only if the cache lacks a file that the request needs. Throws a UsageError if the model cannot be had, and an
/// Error if a download fails halfway.
std::filesystem::path fetch(const Request& request);

}  // namespace braid::download
