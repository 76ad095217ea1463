#pragma once

// The environment variables of huggingface_hub, which braid reads as that package does.

#include <chrono>
#include <filesystem>
#include <string>

namespace braid::download {

using Seconds = std::chrono::duration<double>;

/// The Hugging Face cache, which holds a folder for each model.
std::filesystem::path cache_folder();

/// The name of the variable that forbids requests to the hub. Empty if none does.
std::string offline_variable();

/// The hub's address, without a slash at its end. It may hold a password, so no message shows it as it is.
std::string endpoint();

struct Token {
  std::string secret;  ///< Empty if no token is sent.
  std::string source;  ///< Where the token came from, or why there is none, for messages.
};

/// Throws a UsageError if the stored token cannot be read, or if the token could not be a header's value.
Token access_token();

/// How long the hub may be silent in a request for metadata, and in the download of a file.
Seconds metadata_timeout();
Seconds download_timeout();

bool shows_progress();

}  // namespace braid::download
