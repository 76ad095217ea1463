#pragma once

// A checkpoint is a folder with a safetensors file for each rank that saved it, and a manifest. Any layout can load it.
// docs/checkpoints.md gives the format. These calls are collective over `world`, whose ranks together hold the state
// and all see the folder. If one rank fails, every rank throws its error.

#include <braid/checkpoint/state.h>
#include <braid/error.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>

namespace braid {

/// Makes `folder`, which must not exist. It appears whole and on the disk, or not at all.
void save_checkpoint(const State& state, const std::filesystem::path& folder, const Group& world = {});

struct LoadOptions {
  bool allow_unread = false;  ///< Whether the checkpoint may hold what no rank's state has, such as an optimiser.
};

/// Each rank reads and verifies only its own boxes. Throws a DamagedCheckpoint, or a UsageError if names or shapes do
/// not match, before anything is changed. Also loads plain safetensors, and those of PyTorch's
/// HuggingFaceStorageWriter.
void load_checkpoint(const State& state, const std::filesystem::path& folder, const Group& world = {},
                     const LoadOptions& options = {});

/// Whether `folder` has a checkpoint's manifest. The call does not verify the checkpoint, and is not collective.
bool is_checkpoint(const std::filesystem::path& folder);

/// The texts that `State::annotate` stored in a checkpoint. Not collective. Throws a DamagedCheckpoint if the manifest
/// is missing or damaged.
std::map<std::string, std::string> read_annotations(const std::filesystem::path& folder);

struct CheckpointOptions {
  int64_t keep = 2;    ///< The newest so many are kept; 0 for all.
  bool async = false;  ///< Whether `save` returns as soon as it has a copy of the state in memory.
};

/// The checkpoints of one run, as `root/step-N`.
class Checkpoints {
 public:
  using DamageHandler = std::function<void(const DamagedCheckpoint& damage)>;

  Checkpoints(std::filesystem::path root, const Group& world, const CheckpointOptions& options = {});
  Checkpoints(Checkpoints&& other) noexcept;
  Checkpoints& operator=(Checkpoints&& other) noexcept;
  /// Waits for the last save. If that save has failed and no call has thrown its error, rank 0 prints it to stderr.
  ~Checkpoints();

  /// The steps that have a checkpoint under `root`, valid or not, newest first. Not collective.
  static std::vector<int64_t> steps(const std::filesystem::path& root);
  static std::filesystem::path folder(const std::filesystem::path& root, int64_t step);

  /// Loads the newest valid checkpoint and returns its step, or nothing if there is no checkpoint. A damaged one is
  /// left alone, and reported on rank 0: to `on_damage`, or else to stderr. Throws a DamagedCheckpoint if all are.
  std::optional<int64_t> resume(const State& state, const DamageHandler& on_damage = nullptr);

  /// Waits for the previous save, saves, and only then removes the checkpoints that are too old. A folder that holds
  /// anything but a checkpoint's own files is never removed. If `resume` passed over a damaged checkpoint of the same
  /// step, that one is renamed to `damaged-step-N`. Throws a UsageError if the folder holds a later step, which
  /// `resume` would load in place of this one.
  void save(const State& state, int64_t step);

  /// Returns when the last save is on the disk, or throws its error.
  void wait();
  /// Whether `wait` would block.
  bool busy() const;

  /// Calls `wait`, and then uses `root`, to which the folder has been moved.
  void set_root(std::filesystem::path root);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;  // A save in the background refers to this, and so outlasts a move.
};

}  // namespace braid
