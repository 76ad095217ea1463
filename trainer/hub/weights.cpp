#include "hub/weights.h"

#include "hub/adapters.h"
#include "hub/base_model.h"
#include "support/checksum.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace braid::train {
namespace {

// Folders differ in which modules they have around the decoder: none, one with the head, or a multimodal model.
std::string without_prefix(const std::string& name) {
  for (const std::string_view prefix : {"model.", "transformer.", "language_model."}) {
    if (name.starts_with(prefix)) return without_prefix(name.substr(prefix.size()));
  }
  return name;
}

/// Building even one layer of a model that is far too large may fail, so this looks only at the number of parameters. A
/// smaller difference is left to the comparison of each tensor, which can name one.
void refuse_far_larger_model(const Model& model, double parameters, const TensorStore& store) {
  constexpr double kHarmlessExcess = 1 << 26;
  double stored = 0;
  for (const auto& [name, tensor] : store.tensors())
    stored += static_cast<double>(c10::multiply_integers(tensor.shape));
  if (parameters <= (2 * stored) + kHarmlessExcess) return;
  throw UsageError(
      "the config.json of '{}' describes {:.0f} parameters (a {}), but its weights have only {:.0f}; use the "
      "config.json "
      "that was saved with them",
      model.folder.string(), parameters, model.description, stored);
}

/// The stored tensors' names, by their names without a prefix.
std::map<std::string, std::string> names_in(const TensorStore& store) {
  std::map<std::string, std::string> names;
  for (const auto& [name, tensor] : store.tensors()) {
    const auto [other, is_new] = names.emplace(without_prefix(name), name);
    if (is_new) continue;
    throw UsageError("'{}' has the same tensor twice, as '{}' and as '{}'; remove one of them", store.folder().string(),
                     other->second, name);
  }
  return names;
}

}  // namespace

at::Tensor with_rows(const at::Tensor& weight, int64_t rows) {
  if (weight.size(0) == rows) return weight;
  constexpr int64_t kRowsAtOnce = 1024;
  const at::Tensor sum = at::zeros({weight.size(1)}, at::kDouble);
  for (const at::Tensor& part : weight.split(kRowsAtOnce)) sum.add_(part.sum(0, /*keepdim=*/false, at::kDouble));
  const at::Tensor mean = (sum / weight.size(0)).to(weight.scalar_type());
  return at::cat({weight, mean.expand({rows - weight.size(0), -1})});
}

struct StoredWeights::Adapted {
  Model model;
  Adapters adapters;
  std::map<std::string, Projection> by_weight;
  std::optional<BaseModel> base;
};

StoredWeights::StoredWeights(const Model& model) : store_(model.folder) {
  if (model.saved_adapters) {
    find_adapters(model);
    return;
  }
  DecoderConfig decoder = model.decoder;
  decoder.vocab_size = model.stored_vocabulary;
  decoder.padding_token.reset();
  refuse_far_larger_model(model, parameter_count(decoder_costs(decoder)), store_);
  std::map<std::string, std::string> stored_names = names_in(store_);
  auto unclaimed = stored_names;

  // One layer at a time, since the whole model may not even fit in the address space that a process is granted.
  for (Layers layers = decoder_layers(decoder); !layers.empty(); layers.erase(layers.begin())) {
    for (const Parameter& parameter : layers.front().parameters()) {
      HubTensor place = model.folder_is_checkpoint ? HubTensor{parameter.name()} : model.hub_tensor(parameter.name());
      std::string wanted = without_prefix(place.name);
      // A tied weight may be stored under the name of its other holder.
      if (!stored_names.contains(wanted) && names_.empty() && model.decoder.tied_head &&
          stored_names.contains("lm_head.weight")) {
        wanted = "lm_head.weight";
      }
      if (places_.contains(parameter.name())) continue;
      if (!stored_names.contains(wanted)) {
        throw UsageError("'{}' lacks the tensor '{}', which its config.json calls for", model.folder.string(), wanted);
      }
      unclaimed.erase(wanted);
      place.name = stored_names[wanted];
      const auto& stored = store_.tensors().at(place.name);
      const std::vector<int64_t> shape = place.stored_shape(parameter.shape());
      if (stored.shape != shape || !at::isFloatingType(stored.dtype)) {
        throw UsageError("tensor '{}' in '{}' is {} {}, but its config.json calls for floats {}", place.name,
                         model.folder.string(), c10::toString(stored.dtype), stored.shape, shape);
      }
      places_[names_.emplace_back(parameter.name())] = std::move(place);
    }
  }
  if (!model.folder_is_checkpoint) check_nothing_else(model, std::move(unclaimed));
}

void StoredWeights::find_adapters(const Model& model) {
  adapted_ = std::make_shared<Adapted>(Adapted{model, Adapters(model, model.saved_adapters.value().keys)});
  for (Layers layers = model.layers(); !layers.empty(); layers.erase(layers.begin())) {
    for (const Parameter& parameter : layers.front().parameters()) {
      if (names_.empty() || parameter.name() != names_.front()) names_.push_back(parameter.name());
    }
  }
  for (const Projection& projection : adapted_->adapters.projections()) {
    adapted_->by_weight.emplace(projection.name + ".weight", projection);
    for (const std::string& name : {projection.a(), projection.b()}) {
      if (!store_.tensors().contains(name))
        throw UsageError("'{}' lacks the adapter '{}'", model.folder.string(), name);
      places_[name] = {name};
    }
  }
}

BaseModel& StoredWeights::base() const {
  return adapted_->base ? *adapted_->base : adapted_->base.emplace(adapted_->model);
}

std::vector<std::filesystem::path> StoredWeights::files() const {
  std::vector<std::filesystem::path> files = store_.files();
  if (adapted_) std::ranges::move(base().files(), std::back_inserter(files));
  return files;
}

void StoredWeights::check_nothing_else(const Model& model, std::map<std::string, std::string> unclaimed) {
  if (const auto head = unclaimed.extract("lm_head.weight");
      head && !store_.whole(head.mapped()).equal(read(names_.front()))) {
    throw UsageError("'{}' has an lm_head.weight of its own, so tie_word_embeddings must be false",
                     model.folder.string());
  }
  for (const auto& [name, stored] : unclaimed) {
    // Old folders also hold RoPE's frequencies and causal masks, which follow from config.json.
    if (name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"))
      continue;
    if (model.is_part_of_multimodal &&
        (name.starts_with("vision_tower.") || name.starts_with("multi_modal_projector.")))
      continue;
    throw UsageError("'{}' has the tensor '{}', for which its config.json has no place", model.folder.string(), name);
  }
}

at::Tensor StoredWeights::read(const std::string& name) {
  if (!adapted_) return places_.at(name).read(store_.whole(places_.at(name).name));
  const auto found = adapted_->by_weight.find(name);
  if (found == adapted_->by_weight.end()) return base().read(name);
  return merged_weight(base().read(name), store_.whole(found->second.a()), store_.whole(found->second.b()),
                       adapted_->adapters.options().scale());
}

std::string StoredWeights::checksum() {
  detail::Checksum checksum;
  for (const std::string& name : names_) {
    const at::Tensor values = read(name).to(at::kFloat).contiguous();
    checksum.add({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  }
  return checksum.text();
}

void StoredWeights::verify() {
  for (const auto& [name, place] : places_) {
    const std::vector<int64_t>& shape = store_.tensors().at(place.name).shape;
    store_.verify(place.name, std::vector<int64_t>(shape.size()), shape);
  }
}

std::vector<std::string> weights_notices(const std::filesystem::path& folder) {
  std::optional<TensorStore> store;
  try {
    store.emplace(folder);
  } catch (const UsageError&) {
    return {};
  }
  const std::vector<std::filesystem::path> read = store->files();
  std::set<std::string> unread;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool has_weights = name.find(".safetensors") != std::string::npos || name.starts_with("pytorch_model");
    if (has_weights && std::ranges::count(read, entry.path()) == 0) unread.insert(name);
  }
  std::vector<std::string> notices;
  if (!unread.empty())
    notices.push_back(fmt::format("'{}' has other files of weights, which are not read: {}", folder.string(),
                                  fmt::join(unread, ", ")));
  const auto is_double = [](const auto& item) { return item.second.dtype == at::kDouble; };
  if (std::ranges::any_of(store->tensors(), is_double))
    notices.push_back(fmt::format("'{}' has weights in float64, which braid rounds to float32", folder.string()));
  return notices;
}

void give_first_weights(const Model& model, uint64_t seed, const Parameters& parameters) {
  if (model.folder.empty()) return initialize(parameters, seed);
  StoredWeights weights(model);
  for (const Parameter& parameter : parameters) {
    if (is_adapter(parameter.name())) continue;
    parameter.assign(with_rows(weights.read(parameter.name()), parameter.shape()[0]));
  }
}

}  // namespace braid::train
