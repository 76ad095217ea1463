#include "checkpoint/series.h"

#include <braid/checkpoint/checkpoint.h>

#include "checkpoint/manifest.h"
#include "checkpoint/staging.h"
#include "support/console.h"
#include "support/durable.h"

#include <algorithm>

namespace braid::detail {
namespace {

/// An empty file that keeps a damaged checkpoint from being counted or removed, by later runs too.
std::filesystem::path damage_note(const std::filesystem::path& root, int64_t step) {
  return root / fmt::format(".step-{}.damaged", step);
}

/// Whether `folder` is a checkpoint with nothing else in it, and not a link to one. Only such a folder is ours to
/// remove.
bool is_only_a_checkpoint(const std::filesystem::path& folder) {
  try {
    const Manifest manifest = Manifest::read(folder);
    return !is_symlink(folder) && std::ranges::all_of(entries_of(folder), [&](const std::filesystem::path& entry) {
      return entry.filename() == kManifestFile || manifest.files.contains(entry.filename());
    });
  } catch (const UsageError&) {
    return false;
  }
}

}  // namespace

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& root) {
  std::error_code error;
  std::vector<std::filesystem::path> entries;
  for (const auto& entry : std::filesystem::directory_iterator(root, error)) entries.push_back(entry.path());
  if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
    throw UsageError("cannot read the folder '{}': {}", root.string(), error.message());
  }
  return entries;
}

std::filesystem::path Series::root() const {
  const std::scoped_lock lock(mutex_);
  return root_;
}

void Series::set_root(std::filesystem::path root) {
  const std::scoped_lock lock(mutex_);
  root_ = std::move(root);
}

void Series::mark_damaged(int64_t step) {
  const std::scoped_lock lock(mutex_);
  damaged_.insert(step);
}

void Series::keep_staging(std::string name) {
  const std::scoped_lock lock(mutex_);
  staging_ = std::move(name);
}

bool Series::has(int64_t step) const {
  const std::scoped_lock lock(mutex_);
  return !damaged_.contains(step) && !exists(damage_note(root_, step)) &&
         is_checkpoint(Checkpoints::folder(root_, step));
}

void Series::refuse_later_steps(int64_t step) const {
  for (const int64_t later : Checkpoints::steps(root())) {
    if (later <= step || !has(later)) continue;
    throw UsageError(
        "cannot save step {} beside '{}', which a resumed run would load in its place; call Checkpoints::resume "
        "first, move the later checkpoints away, or save this run to another folder",
        step, Checkpoints::folder(root(), later).string());
  }
}

void Series::tidy() {
  const std::scoped_lock lock(mutex_);
  for (const std::filesystem::path& entry : entries_of(root_)) {
    const std::string name = entry.filename();
    if (name.starts_with(".step-") && entry.extension() == ".partial") remove_or_warn(entry);
    if (Staging::is_name(name) && name != staging_) Staging(entry).close();
  }
  for (const int64_t passed_over : std::exchange(damaged_, {})) replace_file(damage_note(root_, passed_over), "");
}

void Series::make_room(int64_t step) const {
  const std::scoped_lock lock(mutex_);
  if (!exists(damage_note(root_, step))) return;
  std::filesystem::path aside = root_ / fmt::format("damaged-step-{}", step);
  for (int copy = 2; exists(aside); ++copy) aside = root_ / fmt::format("damaged-step-{}.{}", step, copy);
  if (exists(Checkpoints::folder(root_, step))) rename_durably(Checkpoints::folder(root_, step), aside);
  remove(damage_note(root_, step));
}

// A folder that cannot be removed costs disk space, and is no reason to end the run. On NFS it may only be open on
// another host.
void Series::remove_or_warn(std::filesystem::path doomed) {
  const std::filesystem::path leaving = doomed.extension() == ".partial" ? doomed : partial_name(doomed);
  try {
    // Under another name first, so that a crash leaves no half of a checkpoint.
    if (doomed != leaving) rename_durably(doomed, leaving);
    remove_all(doomed = leaving);
  } catch (const std::exception& error) {
    if (!not_removed_.insert(doomed).second) return;
    const auto* const from_system = dynamic_cast<const std::filesystem::filesystem_error*>(&error);
    notice("warning: the old checkpoint '{}' could not be removed, and each save will try again: {}", doomed.string(),
           from_system != nullptr ? from_system->code().message() : error.what());
  }
}

void Series::remove_old(int64_t step) {
  const std::scoped_lock lock(mutex_);
  int64_t newer = 0;
  for (const int64_t old : Checkpoints::steps(root_)) {
    if (keep_ == 0 || old > step || exists(damage_note(root_, old))) continue;
    if (!exists(Checkpoints::folder(root_, old) / kManifestFile) || ++newer <= keep_) continue;
    if (!is_only_a_checkpoint(Checkpoints::folder(root_, old))) continue;
    remove_or_warn(Checkpoints::folder(root_, old));
  }
}

}  // namespace braid::detail
