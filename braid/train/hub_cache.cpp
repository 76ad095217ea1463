#include <braid/base/error.h>
#include <braid/base/files.h>
#include <braid/train/hub_cache.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

namespace braid::train {
namespace {

std::filesystem::path hub_cache() {
  const std::pair<const char*, const char*> places[] = {{"HF_HUB_CACHE", "."},
                                                        {"HUGGINGFACE_HUB_CACHE", "."},
                                                        {"HF_HOME", "hub"},
                                                        {"XDG_CACHE_HOME", "huggingface/hub"},
                                                        {"HOME", ".cache/huggingface/hub"}};
  for (const auto& [variable, below] : places) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return (std::filesystem::path(folder) / below).lexically_normal();
  }
  return {};
}

}  // namespace

bool is_hub_name(const std::string& text) {
  const auto is_alphanumeric = [](char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; };
  const auto is_allowed = [&](char letter) {
    return is_alphanumeric(letter) || std::string_view("-_./").find(letter) != std::string_view::npos;
  };
  return !text.empty() && is_alphanumeric(text.front()) && is_alphanumeric(text.back()) &&
         std::ranges::count(text, '/') <= 1 && std::ranges::all_of(text, is_allowed);
}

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
      "download it with: hf download {0} --include '*.json' --include '*.safetensors'",
      name, hub_cache().string());
}

}  // namespace braid::train
