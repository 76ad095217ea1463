#pragma once

// The frozen weights of a LoRA run, which its checkpoints name and do not hold.

#include "hub/weights.h"

#include <optional>

namespace braid::train {

/// The entry of a run's folder in which braid looks for the run's base model first. It is a user's link to a model that
/// has moved, or the copy that `keep_base_model` has made.
inline constexpr const char* kBaseModelFolder = "base-model";

class BaseModel {
 public:
  /// Finds the base of a model with `saved_adapters`, and verifies its checksum. Downloads it if it is a model of the
  /// hub that has left the cache. Throws a UsageError that says what is wrong with each place, and how to name another.
  explicit BaseModel(const Model& adapted);

  /// The model of the folder that was found. Empty for a base from the seed.
  const std::optional<Model>& stored() const { return stored_; }
  /// Whether that folder lies inside the run's.
  bool is_kept_by_run() const { return is_kept_by_run_; }
  std::vector<std::filesystem::path> files() const;

  /// Returns a box of a frozen weight in its stored dtype, with the rows of the tokens that the run has added. It is
  /// read-only.
  at::Tensor read(const std::string& name, const Box& box);

 private:
  /// Returns why the base is not at `place`, or nothing if it is.
  std::string try_place(const std::filesystem::path& place, const BaseRecord& record);

  DecoderConfig decoder_;
  uint64_t seed_;
  std::optional<Model> stored_;
  std::optional<StoredWeights> weights_;
  std::pair<std::string, at::Tensor> last_drawn_;  // The weight that was last made from the seed.
  bool is_kept_by_run_ = false;
};

/// The record of a job's first weights, which have that `checksum`, as the base of its adapters.
BaseRecord record_of_base(const Model& model, const std::string& checksum, const Config& config);

/// A checkpoint may be pruned by its own run. If the model is one, this copies its weights to `kBaseModelFolder` in
/// `run`, unless they are there. Throws a UsageError if that folder holds anything else.
void keep_base_model(const Model& model, const std::string& checksum, const std::filesystem::path& run);

}  // namespace braid::train
