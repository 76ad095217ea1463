#include "hub/hub_cache.h"

#include <braid/error.h>

#include "support/files.h"
#include "support/paths.h"

#include <algorithm>
#include <cstdlib>

namespace braid::train {
namespace {

/// `text` with each `$NAME` and `${NAME}` of a variable that is set replaced by its value.
std::string expand_variables(std::string_view text) {
  constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  const size_t start = text.find('$');
  if (start == std::string_view::npos) return std::string(text);
  const size_t braces = text.substr(start).starts_with("${") && text.find('}', start) != std::string_view::npos ? 1 : 0;
  const size_t first = start + 1 + braces;
  const size_t end =
      std::min(braces > 0 ? text.find('}', first) : text.find_first_not_of(kLetters, first), text.size());
  const char* value = std::getenv(std::string(text.substr(first, end - first)).c_str());
  return fmt::format("{}{}{}", text.substr(0, start),
                     value != nullptr ? value : text.substr(start, end + braces - start),
                     expand_variables(text.substr(end + braces)));
}

/// Where huggingface_hub keeps models. As it does, this expands `~` and variables in the settings.
std::filesystem::path hub_cache() {
  const std::pair<const char*, const char*> places[] = {
      {"HF_HUB_CACHE", "."}, {"HUGGINGFACE_HUB_CACHE", "."}, {"HF_HOME", "hub"}, {"XDG_CACHE_HOME", "huggingface/hub"}};
  for (const auto& [variable, below] : places) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0')
      return (detail::expand_home(expand_variables(folder)) / below).lexically_normal();
  }
  return detail::expand_home("~/.cache/huggingface/hub");
}

}  // namespace

std::filesystem::path cached_hub_folder(const std::string& name) {
  std::string entry = "models--" + name;
  if (const size_t slash = entry.find('/'); slash != std::string::npos) entry.replace(slash, 1, "--");
  const std::filesystem::path model = hub_cache() / entry;
  std::error_code absent;
  if (exists(model / "refs" / "main", absent)) {
    const std::string revision = detail::read_text(model / "refs" / "main");
    std::filesystem::path folder = model / "snapshots" / revision.substr(0, revision.find('\n'));
    if (exists(folder / "config.json", absent)) return folder;
  }
  throw UsageError(
      "'{0}' is no folder with a config.json, and no model in the Hugging Face cache '{1}'. If it is a model's name, "
      "download it with: hf download {0} --include '*.json' --include '*.safetensors' --include '*.jinja' "
      "--include 'merges.txt' --include 'tokenizer.model'",
      name, hub_cache().string());
}

}  // namespace braid::train
