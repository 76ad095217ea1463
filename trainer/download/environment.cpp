#include "download/environment.h"

#include <braid/error.h>

#include "support/files.h"
#include "support/paths.h"
#include "support/place.h"

#include <strings.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>

namespace braid::download {
namespace {

/// `text` with each `$NAME` and `${NAME}` of a variable that is set replaced by its value.
std::string expand_variables(std::string_view text) {
  constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  std::string expanded;
  for (size_t start = 0; (start = text.find('$')) != std::string_view::npos;) {
    const size_t braces =
        text.substr(start).starts_with("${") && text.find('}', start) != std::string_view::npos ? 1 : 0;
    const size_t first = start + 1 + braces;
    const size_t end =
        std::min(braces > 0 ? text.find('}', first) : text.find_first_not_of(kLetters, first), text.size());
    const char* value = std::getenv(std::string(text.substr(first, end - first)).c_str());
    expanded += text.substr(0, start);
    expanded += value != nullptr ? value : text.substr(start, end + braces - start);
    text.remove_prefix(end + braces);
  }
  return expanded += text;
}

/// The path in a variable, with `~` and other variables expanded. Empty if the variable is not set.
std::filesystem::path path_in(const char* name) {
  return detail::expand_home(expand_variables(detail::variable(name)));
}

std::filesystem::path home_folder() {
  if (auto home = path_in("HF_HOME"); !home.empty()) return home;
  const std::filesystem::path caches = path_in("XDG_CACHE_HOME");
  return (caches.empty() ? detail::expand_home("~/.cache") : caches) / "huggingface";
}

bool is_on(const char* name) {
  const std::string value = detail::variable(name);
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

Seconds timeout_in(const char* name) {
  constexpr Seconds kDefault{10};
  constexpr Seconds kLongest = std::chrono::hours(24);
  const std::string text = detail::variable(name);
  double seconds = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr != end || !(seconds >= 0))
    throw UsageError("{} must be a number of seconds, not '{}'", name, text);
  return seconds == 0 ? kDefault : std::min(Seconds(seconds), kLongest);
}

Token clean_token(std::string text, const std::string& source) {
  constexpr const char* kSpace = " \t\r\n";
  text.erase(0, text.find_first_not_of(kSpace));
  text.erase(text.find_last_not_of(kSpace) + 1);
  if (!std::ranges::all_of(text, [](unsigned char letter) { return std::isgraph(letter) != 0; }))
    throw UsageError("{} has a space, a line end or another character that no token has; copy it again", source);
  return {std::move(text), source};
}

}  // namespace

std::filesystem::path cache_folder() {
  std::filesystem::path folder = path_in("HF_HUB_CACHE");
  if (folder.empty()) folder = path_in("HUGGINGFACE_HUB_CACHE");
  return absolute(folder.empty() ? home_folder() / "hub" : folder);
}

std::string offline_variable() {
  const char* name = detail::variable("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  return is_on(name) ? name : "";
}

std::string endpoint() {
  std::string address = detail::variable("HF_ENDPOINT");
  address.erase(address.find_last_not_of('/') + 1);
  return address.empty() ? "https://huggingface.co" : address;
}

Token access_token() {
  if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
    return {"", "braid sent no token, because HF_HUB_DISABLE_IMPLICIT_TOKEN is set"};
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    Token token = clean_token(detail::variable(name), fmt::format("the token in {}", name));
    if (!token.secret.empty()) return token;
  }
  std::filesystem::path file = path_in("HF_TOKEN_PATH");
  if (file.empty()) file = home_folder() / "token";
  if (std::error_code absent; exists(file, absent)) {
    Token token = clean_token(detail::read_text(file, 1), fmt::format("the token in '{}'", file.string()));
    if (!token.secret.empty()) return token;
  }
  return {"", "braid found no token"};
}

Seconds metadata_timeout() { return timeout_in("HF_HUB_ETAG_TIMEOUT"); }

Seconds download_timeout() { return timeout_in("HF_HUB_DOWNLOAD_TIMEOUT"); }

bool shows_progress() { return !is_on("HF_HUB_DISABLE_PROGRESS_BARS"); }

}  // namespace braid::download
