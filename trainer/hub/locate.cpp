#include "hub/locate.h"

#include "config/hub_name.h"
#include "hub/model.h"

namespace braid::train {

bool is_on_hub(const std::filesystem::path& source) {
  std::error_code absent;
  return is_hub_name(source) && !exists(symlink_status(source, absent));
}

std::filesystem::path fetch_model(download::Request request, const Config& config) {
  request.check_config = [&](const std::filesystem::path& file) { check_config_file(file, config); };
  return download::fetch(request);
}

std::filesystem::path fetch_tokenizer(download::Request request) {
  request.need = download::Need::Tokenizer;
  std::filesystem::path folder = download::fetch(request);
  if (std::error_code absent; exists(folder, absent) && has_tokenizer(folder)) return folder;
  throw UsageError("the model '{}' has no tokenizer; name another model, or a tokenizer.json", request.name);
}

std::filesystem::path locate_model(const std::filesystem::path& source, const std::string& revision) {
  if (is_on_hub(source)) return fetch_model({.name = source, .revision = revision});
  if (revision.empty()) return source;
  throw UsageError("--revision is for a model's name on the hub, but '{}' is a path; remove it", source.string());
}

std::filesystem::path locate_tokenizer(const std::filesystem::path& source) {
  return is_on_hub(source) ? fetch_tokenizer({.name = source}) : source;
}

}  // namespace braid::train
