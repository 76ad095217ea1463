#pragma once

#include <braid/checkpoint/safetensors.h>
#include <braid/models/router.h>

#include "hub/model.h"
#include "hub/quantization.h"

#include <functional>
#include <map>
#include <string>

namespace braid::train {

class BaseModel;

/// Whether that is the name of a router's bias, which is stored with the parameters although it is a buffer.
bool is_router_bias(std::string_view name);

/// Returns a box of the parameter or router's bias that has that name. The tensor is read-only.
using WeightReader = std::function<at::Tensor(const std::string& name, const Box& box)>;

/// The weights in a model's `folder`, under braid's names. For a checkpoint of LoRA adapters, they are the weights of
/// its base model with the adapters merged in, and the first call that needs that model looks for it.
class StoredWeights {
 public:
  /// Throws a UsageError that names a tensor unless the folder has exactly the model's parameters. Reads none of them.
  explicit StoredWeights(const Model& model);

  /// The names of the parameters and the routers' biases, in the model's order.
  const std::vector<std::string>& names() const { return names_; }
  /// Every file that the weights come from, with the index or the manifest that lists them.
  std::vector<std::filesystem::path> files() const;
  /// Returns a box of a parameter in the folder's dtype, or in float32 if that is FP8. The tensor is read-only, because
  /// it may be a view of the file.
  at::Tensor read(const std::string& name, const Box& box = {});
  /// `read` for a model of `vocabulary` tokens, which may be more than the folder has. The row of a new token is the
  /// mean of the others. Its logit then stays below the largest of the old ones, so the model's predictions hardly
  /// change.
  at::Tensor read_for_vocabulary(int64_t vocabulary, const std::string& name, const Box& box);
  /// Throws a DamagedCheckpoint if any weight has changed since it was saved.
  void verify();
  /// A checksum of all of the weights, whatever their files and dtype.
  std::string checksum();

 private:
  struct Adapted;

  /// The stored names of tensors, by their names without a prefix.
  using StoredNames = std::map<std::string, std::string>;

  /// Checks the tensor at `place`, which is a parameter of `shape` or one expert's part of one, and returns its place
  /// in the store.
  HubTensor claim(HubTensor place, at::IntArrayRef shape, const StoredNames& stored_names,
                  StoredNames& unclaimed) const;
  at::Tensor read_place(const HubTensor& place, const Box& box);
  at::Tensor read_merged(const std::string& name, const Box& box);
  void find_adapters(const Model& model);
  BaseModel& base() const;
  void check_nothing_else(const Model& model, StoredNames unclaimed);

  TensorStore store_;
  std::vector<std::string> names_;
  /// One place for each parameter, or in a Hugging Face folder one for each matrix of a stack of experts.
  std::map<std::string, std::vector<HubTensor>> places_;
  bool is_checkpoint_;
  int64_t experts_;
  int64_t vocabulary_;
  std::optional<ScaleBlock> scale_block_;
  /// The stored tensor that was read last, which may have been joined from several files for a number of experts.
  std::pair<std::string, at::Tensor> last_read_;
  std::shared_ptr<Adapted> adapted_;  // Null unless the folder holds adapters.
};

/// Returns the boxes in which to go through a parameter: each of the `experts` of a stack, or else the whole.
std::vector<Box> boxes_by_expert(const std::string& parameter, int64_t experts);

/// What the user should be told of the weights in a model's Hugging Face folder: files and layers that are not read,
/// and values that are converted. Nothing for weights that cannot be read, of which StoredWeights tells.
std::vector<std::string> weights_notices(const Model& model);

/// Fills the routers' `biases`, and this rank's box of each parameter but the adapters. Reads nothing else.
void load_weights(const WeightReader& read, const Parameters& parameters, const NamedTensors& biases);

/// Fills the parameters and the routers' biases from the model's folder, or from the seed. Adds the rows of tokens that
/// the folder lacks. Adapters have their first values already, and are left alone.
void give_first_weights(const Model& model, uint64_t seed, const Parameters& parameters, const NamedTensors& biases);

}  // namespace braid::train
