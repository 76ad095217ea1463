#pragma once

#include <braid/checkpoint/state.h>
#include <braid/models/decoder.h>

#include "config/config.h"
#include "hub/hub_tensor.h"
#include "tokenizer/files.h"

#include <nlohmann/json.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace braid::train {

/// What identifies the frozen weights of a LoRA run, and where the run found them.
struct BaseRecord {
  std::string
      checksum;  ///< `StoredWeights::checksum`. Empty for a model from scratch, whose weights follow from `seed`.
  int64_t seed = 0;
  std::string folder;           ///< An absolute path.
  std::string folder_from_run;  ///< The same path, relative to the run's folder.
  std::string name;             ///< The model's name on the hub, if the job gave one.
  std::string commit;
};

/// What a LoRA run's checkpoint holds beside the adapters' values.
struct SavedAdapters {
  decltype(Config::lora) keys{};
  BaseRecord base;
};

/// All that the trainer knows of a model, whatever its architecture.
struct Model {
  DecoderConfig decoder;
  std::vector<LayerKind> layer_kinds;  ///< The sizes and costs that the model's layers report.
  HubLayout hub_layout;

  std::string description;
  int64_t vocabulary = 0;
  int64_t stored_vocabulary = 0;  ///< The tokens that the weights in `folder` have, before model.vocabulary adds some.
  double parameter_count = 0;
  int64_t context = 0;            ///< The longest sequence that the model was made for.
  bool context_is_limit = false;  ///< Whether the model cannot run a longer sequence at all.

  /// The settings of config.json that no resumed run may change: the model's type, sizes and tying.
  nlohmann::json shape;
  /// The value of every other setting that changes the numbers, by job key, or else by its name in config.json.
  nlohmann::json adjustable;
  /// The whole config.json, in a form that transformers 4 and 5 read alike, with the extra key `kGenerationSettings`.
  nlohmann::json settings;
  /// What the user should be told about the model.
  std::vector<std::string> notices;

  /// The Hugging Face folder or the checkpoint with the weights. Empty if the model starts from the seed.
  std::filesystem::path folder;
  bool folder_is_checkpoint = false;
  bool trained_on_chats = false;                ///< Whether that checkpoint's run was.
  std::optional<SavedAdapters> saved_adapters;  ///< Set if that checkpoint holds only LoRA adapters.
  bool is_part_of_multimodal = false;           ///< Whether `folder` also has a vision tower.
  /// The layers for multi-token prediction that `folder` may have behind the model's last block.
  int64_t prediction_layers = 0;
  /// If `folder` has FP8 matrices, the rows and the columns of each block that shares one scale.
  std::optional<std::array<int64_t, 2>> scale_block;
  TokenizerFiles tokenizer;  ///< Empty if the model comes without a tokenizer.

  /// Returns a new copy of the model's layers, without values.
  Layers layers(DecoderOutput output = DecoderOutput::Logits) const { return decoder_layers(decoder, output); }
  Plan plan(bool sequence_parallel) const { return decoder_plan(decoder, sequence_parallel); }
  HubTensor hub_tensor(const std::string& parameter, int64_t expert = 0) const {
    return hub_layout.place(decoder, parameter, expert);
  }
  /// Returns the index in `layer_kinds` of the layer with that name. A whole block counts as its first part.
  size_t kind_of(const std::string& layer) const;
  /// Whether the layer with that name is a transformer block or a part of one, and so worth recomputing.
  bool is_block(const std::string& layer) const { return layer_kinds[kind_of(layer)].in_block; }

  /// The number of routed experts in a block that has any, or 0.
  int64_t experts() const { return decoder.experts ? decoder.experts->routing.experts : 0; }

  bool has_longrope() const {
    return decoder.rope_scaling && decoder.rope_scaling->type == RopeScaling::Type::LongRope;
  }
  /// Records in `context` and `settings` that the model has been trained on sequences of `length`, if that is more than
  /// before. Does nothing to a model whose context is a limit, or with LongRoPE, whose numbers depend on the context.
  void raise_context(int64_t length);
};

/// The key under which a model's `settings` hold its generation_config.json, if it has one.
inline constexpr const char* kGenerationSettings = "generation_config";
inline constexpr const char* kGenerationFile = "generation_config.json";

/// The names under which a checkpoint of the trainer has a model's `settings` and `tokenizer`, as JSON.
inline constexpr const char* kSavedSettings = "trainer.model";
inline constexpr const char* kSavedTokenizer = "trainer.tokenizer";
/// The annotation that a checkpoint has if its run trains on chats.
inline constexpr const char* kChatsAnnotation = "trainer.chats";

/// What a checkpoint says of its model, beside the weights.
struct CheckpointTexts {
  /// Reads them, and also the entries of `more`.
  static CheckpointTexts read(const std::filesystem::path& folder, State more = {});

  std::map<std::string, std::string> annotations;
  std::string settings;
  std::string tokenizer;
};

/// The model of the checkpoint `folder`, which has those `texts`.
Model open_checkpoint(const std::filesystem::path& folder, const CheckpointTexts& texts, const Config& config = {});

/// The values of `model.architecture` and `model.flavour`.
std::vector<std::string> architecture_names();
std::vector<std::string> flavour_names();
/// Whether a model of that architecture can have the shape of that flavour. True if either is empty.
bool flavour_suits(const std::string& flavour, const std::string& architecture);

/// The model that the `model` keys describe. Throws a UsageError if they describe none.
Model make_model(const Config& config);

/// Throws a UsageError unless braid can run the model of that config.json with the keys of `config`.
void check_config_file(const std::filesystem::path& file, const Config& config);

/// The model of a Hugging Face folder, a checkpoint, or a run's newest valid checkpoint.
/// `config` may change its vocabulary, RoPE and dropout. Throws a UsageError for a folder that is more than one of
/// these.
Model open_model(const std::filesystem::path& folder, const Config& config = {});

}  // namespace braid::train
