#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/control.h>

#include "checkpoint/save.h"
#include "support/console.h"
#include "support/durable.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <future>
#include <set>
#include <sstream>

namespace braid {
namespace {

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& root) {
  std::error_code error;
  std::vector<std::filesystem::path> entries;
  for (const auto& entry : std::filesystem::directory_iterator(root, error)) entries.push_back(entry.path());
  if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
    throw UsageError("cannot read the folder '{}': {}", root.string(), error.message());
  }
  return entries;
}

/// An empty file that keeps a damaged checkpoint from being counted or removed, by later runs too.
std::filesystem::path damage_note(const std::filesystem::path& root, int64_t step) {
  return root / fmt::format(".step-{}.damaged", step);
}

/// Whether `folder` is a checkpoint with nothing else in it, and not a link to one. Only such a folder is ours to
/// remove.
bool is_only_a_checkpoint(const std::filesystem::path& folder) {
  try {
    const detail::Manifest manifest = detail::Manifest::read(folder);
    return !is_symlink(folder) && std::ranges::all_of(entries_of(folder), [&](const std::filesystem::path& entry) {
      return entry.filename() == detail::kManifestFile || manifest.files.contains(entry.filename());
    });
  } catch (const UsageError&) {
    return false;
  }
}

}  // namespace

struct Checkpoints::Impl {
  ~Impl();

  void refuse_later_steps(int64_t step) const;
  void clear_the_way(int64_t step);
  void remove_old(int64_t step);
  void remove_or_warn(std::filesystem::path doomed);

  std::filesystem::path root;
  Group world;
  Group background;
  CheckpointOptions options;
  std::set<int64_t> damaged;
  std::set<std::filesystem::path> not_removed;
  std::future<void> saving;  // Last, so that it ends before what it uses.
};

Checkpoints::Impl::~Impl() {
  if (std::uncaught_exceptions() > 0 || !saving.valid()) return;
  try {
    saving.get();
  } catch (const std::exception& error) {
    if (world.rank() == 0) detail::notice("the last checkpoint was not saved: {}", error.what());
  }
}

Checkpoints::Checkpoints(Checkpoints&& other) noexcept = default;
Checkpoints& Checkpoints::operator=(Checkpoints&& other) noexcept = default;
Checkpoints::~Checkpoints() = default;

Checkpoints::Checkpoints(std::filesystem::path root, const Group& world, const CheckpointOptions& options)
    : impl_(new Impl{std::move(root), world, options.async ? world.split(0, "checkpoint") : world, options}) {
  if (options.keep < 0) throw UsageError("cannot keep {} checkpoints; give 1 or more, or 0 for all", options.keep);
}

std::filesystem::path Checkpoints::folder(const std::filesystem::path& root, int64_t step) {
  return root / fmt::format("step-{}", step);
}

std::vector<int64_t> Checkpoints::steps(const std::filesystem::path& root) {
  std::vector<int64_t> found;
  for (const std::filesystem::path& entry : entries_of(root)) {
    const std::string name = entry.filename();
    int64_t step = -1;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), step);
    if (step >= 0 && folder(root, step) == entry) found.push_back(step);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

std::optional<int64_t> Checkpoints::resume(const State& state, const DamageHandler& on_damage) {
  wait();
  const std::filesystem::path& root = impl().root;
  const Group& world = impl().world;
  std::istringstream listing(text_from_rank_zero(world, [&] { return fmt::to_string(fmt::join(steps(root), " ")); }));
  std::vector<DamagedCheckpoint> damage;
  for (int64_t step = 0; listing >> step;) {
    const std::filesystem::path path = folder(root, step);
    try {
      run_on_rank_zero(world, [&] {
        if (!exists(path / detail::kManifestFile))
          throw DamagedCheckpoint("'{}' is missing", (path / detail::kManifestFile).string());
      });
      load_checkpoint(state, path, world);
    } catch (const DamagedCheckpoint& error) {
      impl().damaged.insert(step);
      const DamagedCheckpoint named("checkpoint {} is damaged: {}", path.filename().string(), error.what());
      damage.push_back(named);
      continue;
    }
    for (const DamagedCheckpoint& passed_over : world.rank() == 0 ? damage : decltype(damage)()) {
      on_damage ? on_damage(passed_over) : detail::notice("{}; passing over it", passed_over.what());
    }
    return step;
  }
  if (damage.empty()) return std::nullopt;
  std::string all;
  for (const DamagedCheckpoint& one : damage) all += fmt::format("\n  {}", one.what());
  throw DamagedCheckpoint("no checkpoint in '{}' is valid; restore one, or move the folder away to start over:{}",
                          root.string(), all);
}

void Checkpoints::save(const State& state, int64_t step) {
  if (step < 0) throw UsageError("the step of a checkpoint must be 0 or more, but is {}", step);
  wait();
  Impl& impl = this->impl();
  run_on_rank_zero(impl.world, [&] { impl.refuse_later_steps(step); });
  const auto write = [&impl, step](detail::Share share) {
    run_on_rank_zero(impl.background, [&] { impl.clear_the_way(step); });
    share.write(folder(impl.root, step), impl.background);
    run_on_rank_zero(impl.background, [&] { impl.remove_old(step); });
  };
  impl.saving = std::async(impl.options.async ? std::launch::async : std::launch::deferred, write,
                           detail::Share(state, impl.world, impl.options.async));
  if (!impl.options.async) wait();
}

void Checkpoints::wait() {
  if (impl().saving.valid()) impl().saving.get();
}

Checkpoints::Impl& Checkpoints::impl() const {
  if (!impl_) throw UsageError("these Checkpoints have been moved from; use the object that they were moved to");
  return *impl_;
}

bool Checkpoints::busy() const {
  return impl().saving.valid() && impl().saving.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
}

void Checkpoints::set_root(std::filesystem::path root) {
  wait();
  impl().root = std::move(root);
}

void Checkpoints::Impl::refuse_later_steps(int64_t step) const {
  for (const int64_t later : steps(root)) {
    if (later <= step || damaged.contains(later) || exists(damage_note(root, later))) continue;
    if (!exists(folder(root, later) / detail::kManifestFile)) continue;
    throw UsageError(
        "cannot save step {} beside '{}', which a resumed run would load in its place; call Checkpoints::resume "
        "first, move the later checkpoints away, or save this run to another folder",
        step, folder(root, later).string());
  }
}

void Checkpoints::Impl::clear_the_way(int64_t step) {
  for (const std::filesystem::path& entry : entries_of(root)) {
    if (entry.filename().string().starts_with(".step-") && entry.extension() == ".partial") remove_or_warn(entry);
  }
  for (const int64_t passed_over : std::exchange(damaged, {})) detail::replace_file(damage_note(root, passed_over), "");
  if (!exists(damage_note(root, step))) return;
  std::filesystem::path aside = root / fmt::format("damaged-step-{}", step);
  for (int copy = 2; exists(aside); ++copy) aside = root / fmt::format("damaged-step-{}.{}", step, copy);
  if (exists(folder(root, step))) detail::rename_durably(folder(root, step), aside);
  remove(damage_note(root, step));
}

// A folder that cannot be removed costs disk space, and is no reason to end the run. On NFS it may only be open on
// another host.
void Checkpoints::Impl::remove_or_warn(std::filesystem::path doomed) {
  const std::filesystem::path leaving = doomed.extension() == ".partial" ? doomed : detail::partial_name(doomed);
  try {
    // Under another name first, so that a crash leaves no half of a checkpoint.
    if (doomed != leaving) detail::rename_durably(doomed, leaving);
    remove_all(doomed = leaving);
  } catch (const std::exception& error) {
    if (!not_removed.insert(doomed).second) return;
    const auto* const from_system = dynamic_cast<const std::filesystem::filesystem_error*>(&error);
    detail::notice("warning: the old checkpoint '{}' could not be removed, and each save will try again: {}",
                   doomed.string(), from_system != nullptr ? from_system->code().message() : error.what());
  }
}

void Checkpoints::Impl::remove_old(int64_t step) {
  int64_t newer = 0;
  for (const int64_t old : steps(root)) {
    if (options.keep == 0 || old > step || exists(damage_note(root, old))) continue;
    if (!exists(folder(root, old) / detail::kManifestFile) || ++newer <= options.keep) continue;
    if (!is_only_a_checkpoint(folder(root, old))) continue;
    remove_or_warn(folder(root, old));
  }
}

}  // namespace braid
