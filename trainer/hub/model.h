#pragma once

#include <braid/nn/layer.h>
#include <braid/tensor_parallel/parallelize.h>

#include "config/config.h"
#include "tokenizer/files.h"

#include <nlohmann/json.hpp>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace braid::train {

/// Where a parameter is among Hugging Face's tensors.
struct HubTensor {
  std::string name;
  bool transposed = false;
  int part = 0;  ///< Of `parts` equal runs of rows, counted after transposing.
  int parts = 1;
};

/// All that the trainer knows of a model, whatever its architecture: it maps tokens [batch, seq] to logits.
struct Model {
  /// For planning.
  struct Sizes {
    int64_t dim = 0;
    int64_t layers = 0;
    int64_t heads = 0;
    int64_t kv_heads = 0;
    int64_t head_dim = 0;
    int64_t ffn = 0;
    bool gated = false;  ///< Whether its MLP has a gate.
    bool tied = false;
    bool attention_dropout = false;
  };

  std::string description;
  Sizes sizes;
  int64_t vocabulary = 0;
  double parameter_count = 0;
  int64_t context = 0;            ///< The longest sequence that it was made for.
  bool context_is_limit = false;  ///< Whether it cannot run a longer one at all.
  std::string block_prefix;       ///< Begins the names of the layers that are worth recomputing.
  bool reads_sample_keys = false;

  /// A new copy, without values.
  std::function<Layers()> layers;
  std::function<Plan(bool sequence_parallel)> plan;
  std::function<HubTensor(const std::string& parameter)> hub_tensor;

  /// The settings of its config.json that no resumed run may change: its type, its sizes and its tying.
  nlohmann::json shape;
  /// The value of every other setting that changes the numbers, by job key, or else by its name in config.json.
  nlohmann::json adjustable;
  /// Its whole config.json, in a form that transformers 4 and 5 read alike. `kGenerationSettings` is one more key in
  /// it.
  nlohmann::json settings;
  /// What the user should be told of it.
  std::vector<std::string> notices;

  /// The Hugging Face folder or the checkpoint that has its weights. Empty for a model that starts from the seed.
  std::filesystem::path folder;
  bool folder_is_checkpoint = false;
  TokenizerFiles tokenizer;  ///< Empty if it comes with none.

  /// Records in `context` and `settings` that it has been trained on sequences of `length`, if that is more than
  /// before. Does nothing to a model whose context is a limit.
  void raise_context(int64_t length);
};

/// The key under which a model's `settings` hold its generation_config.json, if it has one.
inline constexpr const char* kGenerationSettings = "generation_config";
inline constexpr const char* kGenerationFile = "generation_config.json";

/// The names under which a checkpoint of the trainer has a model's `settings` and `tokenizer`, as JSON.
inline constexpr const char* kSavedSettings = "trainer.model";
inline constexpr const char* kSavedTokenizer = "trainer.tokenizer";

/// The values of `model.architecture` and `model.flavour`.
std::vector<std::string> architecture_names();
std::vector<std::string> flavour_names();

/// The model that the `model` keys describe. Throws a UsageError if they describe none.
Model make_model(const Config& config);

/// The model of a Hugging Face folder, a name in its local cache, a checkpoint, or a run's newest valid checkpoint.
/// `config` may change RoPE and dropout. Throws a UsageError for a folder that is more than one of these.
Model open_model(const std::filesystem::path& path, const Config& config = {});

}  // namespace braid::train
