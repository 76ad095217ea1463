#pragma once

// The `lora` keys, applied to a model. The keys name modules as transformers does, where the library has braid's names.

#include <braid/checkpoint/state.h>
#include <braid/lora/lora.h>

#include "hub/model.h"

#include <optional>
#include <string>
#include <vector>

namespace braid::train {

using LoraKeys = decltype(Config::lora);

/// lora.alpha, or else its default.
double lora_alpha(const LoraKeys& keys);

/// One of the decoder's linear modules.
struct Projection {
  std::string name;      ///< In braid's decoder.
  std::string hub_name;  ///< In transformers, where several projections may be one fused module.
  std::string layer;     ///< The finest layer that holds the projection.
  int64_t in = 0;
  int64_t out = 0;
  bool is_rowwise = false;  ///< Whether tensor parallelism divides `in`, rather than `out`.
  /// The projection that holds the A of this one's adapter: itself, or the first part of its fused module.
  std::string holder_of_a;

  std::string a() const { return holder_of_a + ".lora_A.weight"; }
  std::string b() const { return name + ".lora_B.weight"; }
  bool holds_a() const { return holder_of_a == name; }
};

/// The adapters that the `lora` keys give to a model. There are none at rank 0.
class Adapters {
 public:
  /// Throws a UsageError for a target that is no projection of the model. Builds no layer.
  Adapters(const Model& model, const LoraKeys& keys);

  explicit operator bool() const { return !projections_.empty(); }
  const std::vector<Projection>& projections() const { return projections_; }
  const LoraOptions& options() const { return options_; }
  /// The targets, as PEFT's `target_modules`.
  const std::vector<std::string>& targets() const { return targets_; }

  /// The parameters of a projection's adapter on the tensor-parallel rank that has the most, or of all adapters.
  double parameter_count(const Projection& projection, int64_t tp) const;
  double parameter_count() const;

 private:
  LoraOptions options_;
  std::vector<std::string> targets_;
  std::vector<Projection> projections_;
};

/// Returns the model's `layers`, frozen and with the job's adapters if it has any. Comes before other transformations.
Layers with_adapters(Layers layers, const Model& model, const Config& config);

/// Adds the job's adapters to the model's description and notices. Throws a UsageError if the `lora` keys do not suit
/// each other or the model.
void describe_adapters(Model& model, const Config& config);

/// The number of parameters that a job trains.
double trained_parameter_count(const Model& model, const Config& config);

/// Marks each checkpoint of `state` as one of adapters, and reads that mark.
void annotate_with_adapters(State& state, const SavedAdapters& adapters);
std::optional<SavedAdapters> read_saved_adapters(const std::filesystem::path& checkpoint);

}  // namespace braid::train
