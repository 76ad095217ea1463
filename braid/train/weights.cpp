#include <braid/train/weights.h>

#include <ATen/ATen.h>
#include <fmt/ranges.h>

namespace braid::train {
namespace {

// Folders differ in whether they have the prefix of the model with its head.
std::string without_prefix(const std::string& name) {
  for (const std::string_view prefix : {"model.", "transformer."}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

std::vector<int64_t> stored_shape(std::vector<int64_t> shape, const HubTensor& place) {
  shape.front() *= place.parts;
  if (place.transposed) std::swap(shape.front(), shape.back());
  return shape;
}

}  // namespace

StoredWeights::StoredWeights(const Model& model) : store_(model.folder) {
  std::map<std::string, std::string> stored_names;
  for (const auto& [name, tensor] : store_.tensors()) stored_names[without_prefix(name)] = name;
  auto unclaimed = stored_names;

  // One layer at a time, since the whole model may not even fit in the address space that a process is granted.
  for (Layers layers = model.layers(); !layers.empty(); layers.erase(layers.begin())) {
    for (const Parameter& parameter : layers.front().parameters()) {
      HubTensor place = model.folder_is_checkpoint ? HubTensor{parameter.name()} : model.hub_tensor(parameter.name());
      std::string wanted = without_prefix(place.name);
      // A tied weight may be stored under the name of its other holder.
      if (!stored_names.contains(wanted) && names_.empty() && model.shape.at("tie_word_embeddings") == true &&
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
      const std::vector<int64_t> shape = stored_shape(parameter.shape().vec(), place);
      if (stored.shape != shape || !at::isFloatingType(stored.dtype)) {
        throw UsageError("tensor '{}' in '{}' is {} {}, but its config.json calls for floats {}", place.name,
                         model.folder.string(), c10::toString(stored.dtype), stored.shape, shape);
      }
      places_[names_.emplace_back(parameter.name())] = std::move(place);
    }
  }
  if (!model.folder_is_checkpoint) check_nothing_else(model, std::move(unclaimed));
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
    throw UsageError("'{}' has the tensor '{}', for which its config.json has no place", model.folder.string(), name);
  }
}

at::Tensor StoredWeights::read(const std::string& name) {
  const HubTensor& place = places_.at(name);
  const at::Tensor stored = store_.whole(place.name);
  return (place.transposed ? stored.t() : stored).chunk(place.parts)[place.part];
}

void StoredWeights::verify() {
  for (const auto& [name, place] : places_) {
    const std::vector<int64_t>& shape = store_.tensors().at(place.name).shape;
    store_.verify(place.name, std::vector<int64_t>(shape.size()), shape);
  }
}

void give_first_weights(const Model& model, uint64_t seed, const Parameters& parameters) {
  if (model.folder.empty()) return initialize(parameters, seed);
  StoredWeights weights(model);
  for (const Parameter& parameter : parameters) parameter.assign(weights.read(parameter.name()));
}

}  // namespace braid::train
