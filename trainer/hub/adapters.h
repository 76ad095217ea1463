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

/// One of the decoder's linear modules, or one of the three projections of a block's routed experts.
struct Projection {
  std::string name;      ///< In braid's decoder.
  std::string hub_name;  ///< In transformers, where several projections may be one fused module.
  std::string layer;     ///< The finest layer that holds the projection.
  int64_t in = 0;
  int64_t out = 0;
  bool is_rowwise = false;  ///< Whether tensor parallelism divides `in`, rather than `out`.
  /// The projection that holds the A of this one's adapter: itself, or the first part of its fused module.
  std::string holder_of_a;
  bool is_replicated = false;  ///< Whether tensor parallelism divides neither `in` nor `out`.
  int64_t experts = 0;         ///< If not 0, the weight, A and B are stacks with a matrix for each of these experts.
  int64_t active = 1;          ///< How many of the projection's matrices multiply each token.
  /// The other names that select routed experts' projection: those of transformers 4's modules and 5's parameters.
  std::vector<std::string> aliases = {};

  /// The names of the parameters.
  std::string weight() const { return experts > 0 ? name : name + ".weight"; }
  std::string a() const;
  std::string b() const;
  bool holds_a() const { return holder_of_a == name; }
  /// Whether an entry of lora.targets selects the projection.
  bool is_named_by(const std::string& target) const;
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

  /// The parameters of one pair of a projection's A and B, on the tensor-parallel rank that has the most.
  double pair_size(const Projection& projection, int64_t tp) const;
  /// The parameters of a projection's adapter on the rank that has the most, or of all adapters.
  double parameter_count(const Projection& projection, int64_t tp, int64_t ep = 1) const;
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
std::optional<SavedAdapters> read_saved_adapters(const std::filesystem::path& checkpoint,
                                                 const std::map<std::string, std::string>& annotations);

}  // namespace braid::train
