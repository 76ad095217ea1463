#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/control.h>

#include "checkpoint/save.h"
#include "checkpoint/series.h"
#include "checkpoint/staging.h"
#include "support/console.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <future>
#include <sstream>

namespace braid {

struct Checkpoints::Impl {
  ~Impl();

  std::shared_ptr<detail::Series> series;
  Group world;
  Group background;
  CheckpointOptions options;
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
    : impl_(new Impl{std::make_shared<detail::Series>(std::move(root), options.keep), world,
                     options.async ? world.split(0, "checkpoint") : world, options}) {
  if (options.keep < 0) throw UsageError("cannot keep {} checkpoints; give 1 or more, or 0 for all", options.keep);
}

std::filesystem::path Checkpoints::folder(const std::filesystem::path& root, int64_t step) {
  return root / fmt::format("step-{}", step);
}

std::vector<int64_t> Checkpoints::steps(const std::filesystem::path& root) {
  std::vector<int64_t> found;
  for (const std::filesystem::path& entry : detail::entries_of(root)) {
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
  const std::filesystem::path root = impl().series->root();
  const Group& world = impl().world;
  std::istringstream listing(text_from_rank_zero(world, [&] {
    // A launcher may have restarted the job while survivors on other hosts are still saving.
    for (const std::filesystem::path& entry : detail::entries_of(root)) {
      const detail::Staging staging(entry);
      if (detail::Staging::is_name(entry.filename()) && staging.is_in_use()) staging.await();
    }
    return fmt::to_string(fmt::join(steps(root), " "));
  }));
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
      if (world.rank() == 0) impl().series->mark_damaged(step);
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
  run_on_rank_zero(impl.world, [&] { impl.series->refuse_later_steps(step); });
  const auto write = [&impl, step, provisional = state.is_provisional()](detail::Share share) {
    run_on_rank_zero(impl.background, [&] {
      impl.series->tidy();
      impl.series->make_room(step);
    });
    share.write(folder(impl.series->root(), step), impl.background);
    run_on_rank_zero(impl.background, [&] {
      if (!provisional) impl.series->remove_old(step);
    });
  };
  impl.saving = std::async(impl.options.async ? std::launch::async : std::launch::deferred, write,
                           detail::Share::assign(state, impl.world, impl.options.async));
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
  impl().series->set_root(std::move(root));
}

std::shared_ptr<detail::Series> Checkpoints::series() const { return impl().series; }

const Group& Checkpoints::world() const { return impl().world; }

}  // namespace braid
