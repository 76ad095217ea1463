#pragma once

#include <braid/checkpoint/safetensors.h>

#include "hub/model.h"

#include <map>
#include <string>

namespace braid::train {

class BaseModel;

/// The weights in a model's `folder`, under braid's names. For a checkpoint of LoRA adapters, they are the weights of
/// its base model with the adapters merged in, and the first call that needs that model looks for it.
class StoredWeights {
 public:
  /// Throws a UsageError that names a tensor unless the folder has exactly the model's parameters. Reads none of them.
  explicit StoredWeights(const Model& model);

  /// The names of the parameters, in the model's order.
  const std::vector<std::string>& names() const { return names_; }
  /// Every file that the weights come from, with the index or the manifest that lists them.
  std::vector<std::filesystem::path> files() const;
  /// Returns a parameter in the folder's dtype. The tensor is read-only, because it may be a view of the file.
  at::Tensor read(const std::string& name);
  /// Throws a DamagedCheckpoint if any weight has changed since it was saved.
  void verify();
  /// A checksum of all of the weights, whatever their files and dtype.
  std::string checksum();

 private:
  struct Adapted;

  void find_adapters(const Model& model);
  BaseModel& base() const;
  void check_nothing_else(const Model& model, std::map<std::string, std::string> unclaimed);

  TensorStore store_;
  std::vector<std::string> names_;
  std::map<std::string, HubTensor> places_;
  std::shared_ptr<Adapted> adapted_;  // Null unless the folder holds adapters.
};

/// Returns `weight` with `rows` rows, of which the new ones are the mean of the others. A new token's logit then stays
/// below the largest of the old ones, so the model's predictions hardly change.
at::Tensor with_rows(const at::Tensor& weight, int64_t rows);

/// What the user should be told of the weights in a Hugging Face folder: files that are not read, and values that are
/// narrowed. Nothing for weights that cannot be read, of which StoredWeights tells.
std::vector<std::string> weights_notices(const std::filesystem::path& folder);

/// Fills the parameters from the model's folder, or from the seed. Adds the rows of tokens that the folder lacks.
/// Adapters have their first values already, and are left alone.
void give_first_weights(const Model& model, uint64_t seed, const Parameters& parameters);

}  // namespace braid::train
