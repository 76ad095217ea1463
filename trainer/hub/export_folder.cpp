#include "hub/export_folder.h"

#include <braid/error.h>

#include "support/durable.h"
#include "support/permissions.h"

#include <sys/stat.h>

namespace braid::train {

void ExportFolder::check_is_free(const std::filesystem::path& path) {
  if (path.empty()) throw UsageError("the folder to export to has no name; give . for the current one");
  std::error_code error;
  if (!exists(path, error) || (is_directory(path, error) && is_empty(path, error))) return;
  if (error) throw UsageError("cannot read '{}': {}", path.string(), error.message());
  throw UsageError("'{}' exists already; export to a new or empty folder", path.string());
}

ExportFolder::ExportFolder(std::filesystem::path path, const std::vector<std::filesystem::path>& sources)
    : path_(std::move(path)) {
  check_is_free(path_);
  std::filesystem::path first_new = absolute(path_) / "config.json";
  for (std::error_code absent; !is_directory(first_new.parent_path(), absent);) first_new = first_new.parent_path();
  file_mode_ = detail::narrowest_mode(sources, first_new);
  make_folder(path_);
}

void ExportFolder::make_folder(const std::filesystem::path& folder) {
  if (std::error_code absent; folder.empty() || is_directory(folder, absent)) return;
  make_folder(folder.parent_path());
  if (std::error_code absent; is_directory(folder, absent)) return;  // As "made/" and "made/.." are by now.
  const mode_t enter_where_readable = (file_mode_ & (S_IRGRP | S_IROTH)) >> 2;
  if (mkdir(folder.c_str(), S_IRWXU | file_mode_ | enter_where_readable) != 0)
    throw UsageError("cannot create the folder '{}': {}", folder.string(), detail::system_reason());
  made_.emplace_front(folder);
}

std::filesystem::path ExportFolder::create(const std::filesystem::path& name) {
  std::filesystem::path file = path_ / name;
  make_folder(file.parent_path());
  const detail::Descriptor made(open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, file_mode_ | S_IWUSR));
  if (!made) throw Error("cannot create '{}': {}", file.string(), detail::system_reason());
  made_.emplace_front(file);
  return file;
}

void ExportFolder::write(const std::filesystem::path& name, std::string_view bytes) {
  const std::filesystem::path partial = create(detail::partial_name(name));
  detail::DurableFile file(partial);
  file.append(bytes);
  file.finish();
  publish(partial, name);
}

void ExportFolder::publish(const std::filesystem::path& written, const std::filesystem::path& name) {
  if ((file_mode_ & S_IWUSR) == 0)
    permissions(written, std::filesystem::perms::owner_write, std::filesystem::perm_options::remove);
  detail::rename_durably(written, create(name));
}

void ExportFolder::keep() {
  detail::flush_to_disk(path_);
  for (detail::Unfinished& entry : made_) entry.keep();
}

}  // namespace braid::train
