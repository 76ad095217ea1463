#include <braid/base/durable.h>
#include <braid/base/error.h>
#include <braid/train/export_folder.h>

#include <sys/stat.h>

namespace braid::train {

void ExportFolder::check_is_free(const std::filesystem::path& path) {
  if (path.empty()) throw UsageError("the folder to export to has no name; give . for the current one");
  std::error_code error;
  if (!exists(path, error) || (is_directory(path, error) && is_empty(path, error))) return;
  if (error) throw UsageError("cannot read '{}': {}", path.string(), error.message());
  throw UsageError("'{}' exists already; export to a new or empty folder", path.string());
}

ExportFolder::ExportFolder(std::filesystem::path path, std::filesystem::perms file_mode)
    : path_(std::move(path)), file_mode_(file_mode) {
  check_is_free(path_);
  make_folder(path_);
}

void ExportFolder::make_folder(const std::filesystem::path& folder) {
  if (std::error_code absent; folder.empty() || is_directory(folder, absent)) return;
  make_folder(folder.parent_path());
  if (std::error_code absent; is_directory(folder, absent)) return;  // As "made/" and "made/.." are by now.
  const auto mode = static_cast<mode_t>(file_mode_);
  if (mkdir(folder.c_str(), S_IRWXU | mode | ((mode & 0444) >> 2)) != 0)
    throw UsageError("cannot create the folder '{}': {}", folder.string(), detail::system_reason());
  made_.emplace_front(folder);
}

std::filesystem::path ExportFolder::create(const std::filesystem::path& name) {
  std::filesystem::path file = path_ / name;
  make_folder(file.parent_path());
  const detail::Descriptor made(
      open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, static_cast<mode_t>(file_mode_) | S_IWUSR));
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
  using std::filesystem::perms;
  if ((file_mode_ & perms::owner_write) == perms::none)
    permissions(written, perms::owner_write, std::filesystem::perm_options::remove);
  detail::rename_durably(written, create(name));
}

void ExportFolder::keep() {
  detail::flush_to_disk(path_);
  for (detail::Unfinished& entry : made_) entry.keep();
}

}  // namespace braid::train
