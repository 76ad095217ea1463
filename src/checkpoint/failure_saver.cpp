// Why all survivors can reach one step. `update` puts a barrier between the last communication of a step and the change
// of the state. A rank is *prepared* from when it enters that barrier until it has made its change. If any rank has
// made the change, then all ranks have entered the barrier, so each survivor either has the new state or can make it
// alone. Otherwise all survivors have the old state. A prepared rank cannot tell which is the case: it works on the old
// step, until it sees that another rank has begun to save the new one.
//
// Who writes what. At the start, the state is divided into one part for each rank, such that every replica of a rank
// can write that rank's part. A survivor claims its own part, and then those of the replicas after it, until it comes
// to a part that is claimed. staging.h has the rest.

#include <braid/checkpoint/failure_saver.h>
#include <braid/comm/control.h>

#include "checkpoint/save.h"
#include "checkpoint/series.h"
#include "checkpoint/staging.h"
#include "checkpoint/writers.h"
#include "launch/failure.h"
#include "launch/last_work.h"
#include "support/console.h"
#include "support/json.h"

#include <ATen/ATen.h>

#include <mutex>

namespace braid {
namespace {

using Names = std::vector<std::string>;

/// Collective. The names of the entries that this rank and its replicas write between them.
Names names_of_replicas(const State& state, const Group& world, const Group& replicas) {
  detail::Offer offer;
  std::string names;
  run_on_all_ranks(world, [&] {
    offer.expected = state.left_to_others(world);
    for (const auto& [name, entry] : state.entries()) {
      offer.add_place(name, entry);
      names += fmt::format("{} {}\n", name, entry.like ? entry.like->offsets().vec() : std::vector<int64_t>());
    }
  });
  const std::string first = broadcast_text(replicas, detail::checksum(names));
  run_on_all_ranks(world, [&] {
    if (first == detail::checksum(names)) return;
    throw UsageError(
        "rank {} has another state than the first rank of group '{}', so it cannot stand in for that rank; pass the "
        "group of its replicas, and add no per_rank values",
        world.rank(), replicas.name());
  });
  const detail::Assignment assigned = detail::assign_writers(replicas.rank() == 0 ? offer : detail::Offer(), world);
  return nlohmann::json::parse(broadcast_text(replicas, nlohmann::json(assigned).dump()));
}

/// Deals the names out to `parts`, so that those are about equally large.
std::vector<Names> deal_out(Names names, const State& state, int parts) {
  const auto entries = state.entries();
  std::ranges::stable_sort(names, std::greater(), [&](const std::string& name) {
    const auto& like = entries.at(name).like;
    return like ? like->local().numel() : 0;
  });
  std::vector<Names> dealt(parts);
  for (size_t i = 0; i < names.size(); ++i) dealt[i % parts].push_back(std::move(names[i]));
  return dealt;
}

}  // namespace

class FailureSaver::Impl {
 public:
  Impl(std::shared_ptr<detail::Series> series, Group world, const Group& replicas, int64_t step,
       std::function<State()> state, Reporter report)
      : series_(std::move(series)),
        world_(std::move(world)),
        replica_(replicas.rank()),
        state_(std::move(state)),
        report_(report ? std::move(report) : detail::write_notice),
        step_(step) {
    const State now = state_();
    names_ = deal_out(names_of_replicas(now, world_, replicas), now, replicas.size());
    for (const std::string& rank : replicas.all_gather_text(std::to_string(world_.rank())))
      parts_.push_back(std::stoi(rank));
    folder_ = text_from_rank_zero(world_, [&] {
      const std::string name = detail::Staging::new_name();
      std::error_code error;
      series_->keep_staging(name);
      if (create_directories(series_->root() / name, error); error)
        throw Error("cannot create '{}': {}", (series_->root() / name).string(), error.message());
      series_->tidy();
      return name;
    });
  }

  detail::Staging staging() const { return detail::Staging(series_->root() / folder_); }

  void update(int64_t step, const std::function<void()>& apply) {
    // An aborted collective leaves garbage on a GPU. Once the GPU has caught up, `barrier` throws if there was an
    // abort.
    if (!world_.device().is_cpu()) at::zeros({}, world_.device()).cpu();
    std::unique_lock lock(state_mutex_);
    const Future all_prepared = world_.barrier();
    prepared_ = {step, &apply};
    lock.unlock();
    try {
      all_prepared.wait();
    } catch (const std::exception& error) {
      fail(error);
      lock.lock();
      prepared_.reset();
      throw;
    }
    lock.lock();
    advance();
  }

  void fail(const std::exception& error) {
    if (dynamic_cast<const UsageError*>(&error) != nullptr) return cancel();
    detail::raise_failure(error);
    save();
  }

  void cancel() {
    const std::scoped_lock lock(saving_);
    if (!std::exchange(is_over_, true)) staging().close();
  }

  void save() {
    const std::scoped_lock once(saving_);
    if (std::exchange(is_over_, true)) return;
    const detail::Staging staging = this->staging();
    const detail::BusySignal alive([] {});
    std::optional<detail::BusySignal> at_work(std::in_place, [&] { staging.beat(); });
    const std::scoped_lock lock(state_mutex_);
    const auto is_ahead = [&] { return prepared_ && staging.has_begun(prepared_->first); };
    try {
      while (staging.is_open()) {
        if (!at_work) at_work.emplace([&] { staging.beat(); });
        if (is_ahead()) advance();
        if (step_) write_parts(staging);
        at_work.reset();
        if (!staging.await(is_ahead)) throw Error("the surviving ranks do not hold the whole state");
      }
    } catch (const std::exception& error) {
      if (staging.close()) report_(fmt::format("The last step could not be saved: {}", error.what()));
    }
  }

 private:
  /// Makes the change that is prepared, unless that has been done. A change that throws leaves the state of no step.
  void advance() {
    if (!prepared_) return;
    const auto [step, apply] = *std::exchange(prepared_, std::nullopt);
    step_.reset();
    (*apply)();
    step_ = step;
  }

  void write_parts(const detail::Staging& staging) {
    const int64_t step = *step_;
    if (step == 0 || series_->has(step)) return static_cast<void>(staging.close());
    const State state = state_();
    const auto mode = static_cast<mode_t>(state.permissions());
    const auto entries = state.entries();
    for (size_t replica = replica_; staging.claim(step, parts_[replica]); replica = (replica + 1) % parts_.size()) {
      const int part = parts_[replica];
      detail::Share share(entries, names_[replica], /*copy=*/false, mode);
      if (part == 0) share.annotate(state.annotations());
      if (!staging.finish(step, part, world_.size(), share.write_file(staging.files(step), part), mode)) continue;

      const std::filesystem::path folder = Checkpoints::folder(series_->root(), step);
      if (!series_->has(step)) {
        series_->make_room(step);
        detail::commit(staging.manifests(step, world_.size()), staging.files(step), folder, mode);
        if (!state.is_provisional()) series_->remove_old(step);
      }
      report_(fmt::format("The surviving ranks have saved {}", folder.string()));
      return static_cast<void>(staging.close());
    }
  }

  std::shared_ptr<detail::Series> series_;
  Group world_;
  size_t replica_;
  std::function<State()> state_;
  Reporter report_;
  std::vector<Names> names_;  // Of each replica's part.
  std::vector<int> parts_;    // The number of each replica's part, which is its rank in the world.
  std::string folder_;

  std::mutex saving_;
  bool is_over_ = false;

  std::mutex state_mutex_;
  std::optional<int64_t> step_;
  std::optional<std::pair<int64_t, const std::function<void()>*>> prepared_;
};

FailureSaver::FailureSaver(Checkpoints& checkpoints, const Group& replicas, int64_t step, std::function<State()> state,
                           Reporter report)
    : impl_(std::make_shared<Impl>(checkpoints.series(), checkpoints.world(), replicas, step, std::move(state),
                                   std::move(report))) {
  detail::set_last_work([impl = std::weak_ptr(impl_)] {
    if (const auto alive = impl.lock()) alive->save();
  });
}

FailureSaver::~FailureSaver() { cancel(); }

void FailureSaver::run(const std::function<void()>& work) {
  const detail::DeferredTermination deferred;
  try {
    work();
  } catch (const std::exception& error) {
    impl_->fail(error);
    throw;
  }
}

void FailureSaver::update(int64_t step, const std::function<void()>& apply) { impl_->update(step, apply); }

void FailureSaver::cancel() { impl_->cancel(); }

}  // namespace braid
