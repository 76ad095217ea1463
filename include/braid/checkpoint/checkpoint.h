#pragma once

/// \file
/// A checkpoint is a folder with a safetensors file for each rank that saved it, and a manifest. Any layout can load a
/// checkpoint. docs/checkpoints.md gives the format. The calls below are collective over `world`, whose ranks together
/// hold the state and must all see the folder. If one rank fails, every rank throws that rank's error.

#include <braid/checkpoint/state.h>
#include <braid/error.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>

namespace braid {

namespace detail {
class Series;
}

/// Saves `state` as the checkpoint `folder`, which must not exist. The folder appears only once it is complete and
/// flushed to the disk.
void save_checkpoint(const State& state, const std::filesystem::path& folder, const Group& world = {});

/// The settings of `load_checkpoint`.
struct LoadOptions {
  /// Whether the checkpoint may have entries that no rank's state has, such as those of an optimiser.
  bool allow_unread = false;
};

/// Loads the checkpoint `folder` into `state`. Each rank reads and verifies only its own part of each tensor. Before it
/// changes anything, the call throws a DamagedCheckpoint for a damaged file, or a UsageError if names or shapes do not
/// match. `folder` may also hold plain safetensors files, or the files of PyTorch's HuggingFaceStorageWriter.
void load_checkpoint(const State& state, const std::filesystem::path& folder, const Group& world = {},
                     const LoadOptions& options = {});

/// Whether `folder` has a checkpoint's manifest. The call does not verify the checkpoint, and is not collective.
bool is_checkpoint(const std::filesystem::path& folder);

/// Returns the texts that `State::annotate` stored in a checkpoint. The call is not collective. Throws a
/// DamagedCheckpoint if the manifest is missing or damaged.
std::map<std::string, std::string> read_annotations(const std::filesystem::path& folder);

/// The settings of `Checkpoints`.
struct CheckpointOptions {
  int64_t keep = 2;    ///< The number of newest checkpoints to keep. 0 keeps all.
  bool async = false;  ///< Whether `save` returns as soon as it has a copy of the state in memory.
};

/// Saves, resumes and removes the checkpoints of one run, which are the folders `root/step-N`.
class Checkpoints {
 public:
  /// A function that `resume` calls on rank 0 for each damaged checkpoint that it passes over.
  using DamageHandler = std::function<void(const DamagedCheckpoint& damage)>;

  /// Manages the checkpoints in the folder `root`, for the ranks of `world`.
  Checkpoints(std::filesystem::path root, const Group& world, const CheckpointOptions& options = {});
  /// Takes over the other object's folder, and any save that is still running.
  Checkpoints(Checkpoints&& other) noexcept;
  /// Waits for this object's last save as the destructor does, and takes over the other object's.
  Checkpoints& operator=(Checkpoints&& other) noexcept;
  /// Waits for the last save. If that save has failed and no call has thrown its error, rank 0 prints it to stderr.
  ~Checkpoints();

  /// Returns the steps that have a checkpoint under `root`, valid or not, newest first. The call is not collective.
  static std::vector<int64_t> steps(const std::filesystem::path& root);
  /// Returns the path of the checkpoint of `step`.
  static std::filesystem::path folder(const std::filesystem::path& root, int64_t step);

  /// Loads the newest valid checkpoint and returns its step, or nothing if there is no checkpoint. A damaged checkpoint
  /// is left alone, and reported on rank 0: to `on_damage`, or else to stderr. Throws a DamagedCheckpoint if every
  /// checkpoint is damaged.
  std::optional<int64_t> resume(const State& state, const DamageHandler& on_damage = nullptr);

  /// Waits for the previous save, saves `state`, and only then removes the checkpoints that are too old. A folder that
  /// holds anything but a checkpoint's own files is never removed. If `resume` passed over a damaged checkpoint of the
  /// same step, that checkpoint is renamed to `damaged-step-N`. Throws a UsageError if `root` holds a later step, which
  /// `resume` would load in place of this one.
  void save(const State& state, int64_t step);

  /// Returns when the last save is on the disk, or throws its error.
  void wait();
  /// Whether `wait` would block.
  bool busy() const;

  /// Calls `wait`, and then uses `root` for later calls. Call `set_root` after the run's folder has been moved.
  void set_root(std::filesystem::path root);

 private:
  friend class FailureSaver;

  struct Impl;
  Impl& impl() const;
  std::shared_ptr<detail::Series> series() const;
  const Group& world() const;

  std::unique_ptr<Impl> impl_;  // A save in the background refers to this, and so outlasts a move.
};

}  // namespace braid
