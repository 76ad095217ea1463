#include "hub/weights.h"

#include <braid/models/router.h>

#include "hub/adapters.h"
#include "hub/base_model.h"
#include "support/checksum.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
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

at::Tensor with_rows(const at::Tensor& weight, int64_t rows) {
  constexpr int64_t kRowsAtOnce = 1024;
  const at::Tensor sum = at::zeros({weight.size(1)}, at::kDouble);
  for (const at::Tensor& part : weight.split(kRowsAtOnce)) sum.add_(part.sum(0, /*keepdim=*/false, at::kDouble));
  const at::Tensor mean = (sum / weight.size(0)).to(weight.scalar_type());
  return at::cat({weight, mean.expand({rows - weight.size(0), -1})});
}

/// Whether a stored tensor, named without its prefix, is in a layer for multi-token prediction. transformers skips
/// DeepSeek-V3's by its number, also for a model with fewer layers.
bool is_for_prediction(const Model& model, const std::string& name) {
  constexpr int64_t kDeepSeekLayers = 61;
  const std::string blocks = fmt::format("{}.", model.decoder.family.names.blocks);
  int64_t layer = -1;
  if (name.starts_with(blocks)) std::from_chars(name.data() + blocks.size(), name.data() + name.size(), layer);
  const int64_t behind = layer - model.decoder.layers;
  return model.prediction_layers > 0 && behind >= 0 && (behind < model.prediction_layers || layer == kDeepSeekLayers);
}

/// Calls `visit` with the name and the shape of each parameter and router's bias, in the model's order. Builds one
/// layer at a time, since the whole model may not even fit in the address space that a process is granted.
void for_each_weight(const DecoderConfig& model,
                     const std::function<void(const std::string&, at::IntArrayRef)>& visit) {
  std::set<std::string> seen;
  for (Layers layers = decoder_layers(model); !layers.empty(); layers.erase(layers.begin())) {
    for (const Parameter& parameter : layers.front().parameters()) {
      if (seen.insert(parameter.name()).second) visit(parameter.name(), parameter.shape());
    }
    for (const auto& [name, bias] : router_biases({layers.front()})) visit(name, bias.sizes());
  }
}

/// Returns a box of a stored tensor, after verifying no more than that box.
at::Tensor read_stored_box(TensorStore& store, const std::string& name, const Box& box) {
  const StoredTensor& stored = store.tensors().at(name);
  std::vector<int64_t> offsets(stored.shape.size());
  std::vector<int64_t> sizes = stored.shape;
  for (size_t dim = 0; dim < box.size(); ++dim) {
    offsets[dim] = box[dim].start;
    sizes[dim] = box[dim].length;
  }
  if (sizes == stored.shape) return store.whole(name);
  store.verify(name, offsets, sizes);
  at::Tensor values = at::empty(sizes, stored.dtype);
  store.read(name, offsets, values);
  return values;
}

}  // namespace

bool is_router_bias(std::string_view name) { return name.ends_with(kRouterBias); }

std::vector<Box> boxes_by_expert(const std::string& parameter, int64_t experts) {
  if (!is_stack_of_experts(parameter)) return {Box()};
  std::vector<Box> boxes;
  for (int64_t expert = 0; expert < experts; ++expert) boxes.push_back({Range{expert, 1}});
  return boxes;
}

struct StoredWeights::Adapted {
  Model model;
  Adapters adapters;
  std::map<std::string, Projection> by_weight;
  std::optional<BaseModel> base;
};

StoredWeights::StoredWeights(const Model& model)
    : store_(model.folder),
      is_checkpoint_(model.folder_is_checkpoint),
      experts_(model.experts()),
      vocabulary_(model.stored_vocabulary),
      scale_block_(model.scale_block) {
  if (model.saved_adapters) {
    find_adapters(model);
    return;
  }
  DecoderConfig decoder = model.decoder;
  decoder.vocab_size = model.stored_vocabulary;
  decoder.padding_token.reset();
  refuse_far_larger_model(model, parameter_count(decoder_costs(decoder)), store_);
  const StoredNames stored_names = names_in(store_);
  StoredNames unclaimed = stored_names;
  HubLayout layout = model.hub_layout;
  layout.fused_experts = std::ranges::any_of(
      stored_names, [](const auto& entry) { return entry.first.ends_with(".experts.gate_up_proj"); });

  for_each_weight(decoder, [&](const std::string& name, at::IntArrayRef shape) {
    const bool is_stack = !is_checkpoint_ && is_stack_of_experts(name);
    for (int64_t expert = 0; expert < (is_stack ? experts_ : 1); ++expert) {
      HubTensor place = is_checkpoint_ ? HubTensor{name} : layout.place(decoder, name, expert);
      // A tied weight may be stored under the name of its other holder.
      if (names_.empty() && decoder.tied_head && !stored_names.contains(without_prefix(place.name)) &&
          stored_names.contains("lm_head.weight"))
        place.name = "lm_head.weight";
      places_[name].push_back(claim(std::move(place), shape.slice(is_stack ? 1 : 0), stored_names, unclaimed));
    }
    names_.push_back(name);
  });
  if (!is_checkpoint_) check_nothing_else(model, std::move(unclaimed));
}

HubTensor StoredWeights::claim(HubTensor place, at::IntArrayRef shape, const StoredNames& stored_names,
                               StoredNames& unclaimed) const {
  const std::string wanted = without_prefix(place.name);
  const std::string folder = store_.folder().string();
  if (!stored_names.contains(wanted))
    throw UsageError("'{}' lacks the tensor '{}', which its config.json calls for", folder, wanted);
  unclaimed.erase(wanted);
  place.name = stored_names.at(wanted);
  const StoredTensor& stored = store_.tensors().at(place.name);
  if (stored.shape != place.stored_shape(shape) || !at::isFloatingType(stored.dtype)) {
    throw UsageError(
        "tensor '{}' in '{}' is {} {}, but its config.json calls for floats {}; correct the size there, or add it if "
        "the file leaves it to transformers' default",
        place.name, folder, c10::toString(stored.dtype), stored.shape, place.stored_shape(shape));
  }
  if (is_quantized(stored)) unclaimed.erase(without_prefix(checked_scales(store_, place, scale_block_)));
  return place;
}

void StoredWeights::find_adapters(const Model& model) {
  adapted_ = std::make_shared<Adapted>(Adapted{model, Adapters(model, model.saved_adapters.value().keys)});
  for_each_weight(model.decoder, [&](const std::string& name, at::IntArrayRef /*shape*/) {
    names_.push_back(name);
    if (is_router_bias(name) && store_.tensors().contains(name)) places_[name] = {HubTensor{name}};
  });
  for (const Projection& projection : adapted_->adapters.projections()) {
    adapted_->by_weight.emplace(projection.weight(), projection);
    for (const std::string& name : {projection.a(), projection.b()}) {
      if (!store_.tensors().contains(name))
        throw UsageError("'{}' lacks the adapter '{}'", model.folder.string(), name);
      places_[name] = {HubTensor{name}};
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

void StoredWeights::check_nothing_else(const Model& model, StoredNames unclaimed) {
  if (const auto head = unclaimed.extract("lm_head.weight");
      head && !store_.whole(head.mapped()).equal(read(names_.front()))) {
    throw UsageError("'{}' has an lm_head.weight of its own, so tie_word_embeddings must be false",
                     model.folder.string());
  }
  for (const auto& [name, empty] : model.hub_layout.empty_tensors(model.decoder)) {
    const auto found = unclaimed.find(without_prefix(name));
    if (found != unclaimed.end() && store_.tensors().at(found->second).shape == empty.sizes()) unclaimed.erase(found);
  }
  for (const auto& [name, stored] : unclaimed) {
    if (is_for_prediction(model, name)) continue;
    // Old folders also hold RoPE's frequencies and causal masks, which follow from config.json.
    if (name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"))
      continue;
    if (model.is_part_of_multimodal &&
        (name.starts_with("vision_tower.") || name.starts_with("multi_modal_projector.")))
      continue;
    throw UsageError("'{}' has the tensor '{}', for which its config.json has no place", model.folder.string(), name);
  }
}

at::Tensor StoredWeights::read_place(const HubTensor& place, const Box& box) {
  if (is_checkpoint_) return read_stored_box(store_, place.name, box);
  if (is_quantized(store_.tensors().at(place.name))) return read_dequantized(store_, place, scale_block_.value(), box);
  if (last_read_.first != place.name) last_read_ = {place.name, store_.whole(place.name)};
  return box_of(place.read(last_read_.second), box);
}

at::Tensor StoredWeights::read_merged(const std::string& name, const Box& box) {
  const auto found = adapted_->by_weight.find(name);
  if (found == adapted_->by_weight.end()) return base().read(name, box);
  // Only the experts that the box has are merged, and each as a whole.
  const bool by_expert = found->second.experts > 0 && !box.empty();
  const Box experts = by_expert ? Box{box.front()} : Box();
  Box inside = box;
  if (by_expert) inside.front().start = 0;
  return box_of(
      merged_weight(base().read(name, experts), read_stored_box(store_, found->second.a(), experts),
                    read_stored_box(store_, found->second.b(), experts), adapted_->adapters.options().scale()),
      inside);
}

at::Tensor StoredWeights::read(const std::string& name, const Box& box) {
  if (adapted_ && !places_.contains(name)) return read_merged(name, box);
  const std::vector<HubTensor>& places = places_.at(name);
  if (is_checkpoint_ || !is_stack_of_experts(name)) return read_place(places.front(), box);
  const Range experts = box.empty() ? Range{0, experts_} : box.front();
  const Box in_matrix(box.begin() + (box.empty() ? 0 : 1), box.end());
  Tensors matrices;
  for (int64_t i = 0; i < experts.length; ++i) matrices.push_back(read_place(places.at(experts.start + i), in_matrix));
  return matrices.size() == 1 ? matrices.front().unsqueeze(0) : at::stack(matrices);
}

at::Tensor StoredWeights::read_for_vocabulary(int64_t vocabulary, const std::string& name, const Box& box) {
  const bool has_tokens = name == "lm_head.weight" || name == names_.front();
  return has_tokens && vocabulary > vocabulary_ ? box_of(with_rows(read(name), vocabulary), box) : read(name, box);
}

std::string StoredWeights::checksum() {
  detail::Checksum checksum;
  for (const std::string& name : names_) {
    for (const Box& box : boxes_by_expert(name, experts_)) {
      const at::Tensor values = read(name, box).to(at::kFloat).contiguous();
      checksum.add({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
    }
  }
  return checksum.text();
}

void StoredWeights::verify() {
  for (const auto& [name, places] : places_) {
    for (const HubTensor& place : places) {
      const std::vector<int64_t>& shape = store_.tensors().at(place.name).shape;
      store_.verify(place.name, std::vector<int64_t>(shape.size()), shape);
    }
  }
}

std::vector<std::string> weights_notices(const Model& model) {
  const std::filesystem::path& folder = model.folder;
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
  if (std::ranges::any_of(store->tensors(), [](const auto& item) { return is_quantized(item.second); }))
    notices.push_back(
        fmt::format("'{}' has weights in FP8, which braid dequantises; an export is not quantised", folder.string()));
  if (std::ranges::any_of(store->tensors(),
                          [&](const auto& item) { return is_for_prediction(model, without_prefix(item.first)); }))
    notices.push_back(fmt::format(
        "'{}' has weights for multi-token prediction, which braid, like transformers, neither reads nor exports",
        folder.string()));
  return notices;
}

void load_weights(const WeightReader& read, const Parameters& parameters, const NamedTensors& biases) {
  for (const Parameter& parameter : parameters) {
    if (is_adapter(parameter.name())) continue;
    parameter.fill([&](const at::Tensor& local) {
      if (local.numel() == 0) return;
      Box box;
      for (int64_t dim = 0; dim < local.dim(); ++dim) box.push_back({parameter.offsets()[dim], local.size(dim)});
      // One expert at a time, so that the box is not in memory twice.
      const int64_t step = is_stack_of_experts(parameter.name()) ? 1 : local.size(0);
      for (box[0].length = step; const at::Tensor& part : local.split(step)) {
        part.copy_(read(parameter.name(), box));
        box[0].start += step;
      }
    });
  }
  for (const auto& [name, bias] : biases) bias.copy_(read(name, {}));
}

void give_first_weights(const Model& model, uint64_t seed, const Parameters& parameters, const NamedTensors& biases) {
  if (model.folder.empty()) return initialize(parameters, seed);
  StoredWeights weights(model);
  load_weights(std::bind_front(&StoredWeights::read_for_vocabulary, &weights, model.vocabulary), parameters, biases);
}

}  // namespace braid::train
