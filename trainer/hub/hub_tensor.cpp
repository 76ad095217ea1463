#include "hub/hub_tensor.h"

#include <braid/lora/lora.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace braid::train {
namespace {

/// Returns the parameter's elements as a view of `stored`: [groups, rows / groups, ...].
at::Tensor grouped_view(const HubTensor& place, at::Tensor stored) {
  if (place.stacked > 0) stored = stored.select(0, place.index);
  if (place.transposed) stored = stored.t();
  stored = stored.unflatten(0, {place.groups, -1});
  if (place.part_rows.empty()) return stored;
  const int64_t first = std::reduce(place.part_rows.begin(), place.part_rows.begin() + place.part);
  return stored.narrow(1, first / place.groups, place.part_rows[place.part] / place.groups);
}

/// If the parameter is in one of the modules `parts`, moves its place into the module `fused`, which holds all of them.
void place_in_fused_module(HubTensor& place, const std::string& fused, const std::vector<std::string_view>& parts,
                           const std::vector<int64_t>& rows) {
  for (size_t part = 0; part < parts.size() && !fused.empty(); ++part) {
    const size_t at = place.name.find(fmt::format(".{}.", parts[part]));
    if (at == std::string::npos) continue;
    place.name.replace(at + 1, parts[part].size(), fused);
    place.part_rows = rows;
    place.part = part;
    return;
  }
}

constexpr std::string_view kInExperts = ".mlp.experts.";

/// Moves `place`, which has the name of a stack of experts, to the matrix of `expert`.
void place_expert(HubTensor& place, const HubLayout& layout, const ExpertsConfig& experts, int64_t expert) {
  const size_t part = place.name.ends_with("gate_proj") ? 0 : place.name.ends_with("up_proj") ? 1 : 2;
  place.name.erase(place.name.rfind('.') + 1);
  if (!layout.fused_experts) {
    place.name += fmt::format("{}.{}.weight", expert, layout.expert_modules.at(part));
    return;
  }
  place.name += part < 2 ? "gate_up_proj" : "down_proj";
  place.stacked = experts.routing.experts;
  place.index = expert;
  if (part == 2) return;
  place.part_rows = {experts.ffn_dim, experts.ffn_dim};
  place.part = part;
}

}  // namespace

at::Tensor box_of(at::Tensor whole, const Box& box) {
  for (int64_t dim = 0; const Range& range : box) whole = whole.narrow(dim++, range.start, range.length);
  return whole;
}

bool is_stack_of_experts(std::string_view parameter) {
  return parameter.find(kInExperts) != std::string_view::npos && parameter.ends_with("_proj") && !is_adapter(parameter);
}

std::vector<int64_t> HubTensor::stored_shape(at::IntArrayRef shape) const {
  std::vector<int64_t> stored = shape.vec();
  if (!part_rows.empty()) stored.front() = std::reduce(part_rows.begin(), part_rows.end());
  if (transposed) std::swap(stored.front(), stored.back());
  if (stacked > 0) stored.insert(stored.begin(), stacked);
  return stored;
}

at::Tensor HubTensor::read(const at::Tensor& stored) const { return grouped_view(*this, stored).flatten(0, 1); }

void HubTensor::write(const at::Tensor& stored, const at::Tensor& parameter) const {
  grouped_view(*this, stored).copy_(parameter.unflatten(0, {groups, -1}));
}

HubTensor HubLayout::place(const DecoderConfig& model, const std::string& parameter, int64_t expert) const {
  if (parameter.starts_with("lm_head.")) return {.name = parameter};
  const Family::Names& names = model.family.names;
  const auto is_in = [&](std::string_view module) {
    return parameter.find(fmt::format(".{}.", module)) != std::string::npos;
  };
  // `t()` leaves a bias as it is.
  HubTensor place{.name = prefix + parameter, .transposed = transposed && (is_in(names.attention) || is_in("mlp"))};
  const int64_t kv_rows = model.kv_heads * model.head_dim;
  place_in_fused_module(place, qkv, {"q_proj", "k_proj", "v_proj"}, {model.heads * model.head_dim, kv_rows, kv_rows});
  place_in_fused_module(place, gate_up, {"gate_proj", names.mlp_up}, {model.ffn_dim, model.ffn_dim});
  if (is_stack_of_experts(parameter)) place_expert(place, *this, model.experts.value(), expert);
  if (is_in("mlp") && !fused_experts) place.name.replace(place.name.find(".mlp.") + 1, std::strlen("mlp"), routed_mlp);
  return place;
}

NamedTensors HubLayout::empty_tensors(const DecoderConfig& model) const {
  NamedTensors tensors;
  if (!always_has_shared_experts || !model.experts || model.experts->shared_ffn_dim > 0) return tensors;
  for (int64_t i = 0; i < model.layers; ++i) {
    if (!model.is_routed(i)) continue;
    const std::string module = fmt::format("{}{}.{}.mlp.shared_experts.", prefix, model.family.names.blocks, i);
    tensors[module + "gate_proj.weight"] = tensors[module + "up_proj.weight"] = at::empty({0, model.dim});
    tensors[module + "down_proj.weight"] = at::empty({model.dim, 0});
  }
  return tensors;
}

std::optional<at::Tensor> HubTensorAssembler::add(const HubTensor& place, const at::Tensor& parameter) {
  const std::vector<int64_t> shape = place.stored_shape(parameter.sizes());
  // A parameter that is stored as it is needs no copy.
  if (parameter.sizes() == at::IntArrayRef(shape) && !place.transposed) return parameter.contiguous();
  Unfinished& entry = unfinished_[place.name];
  if (!entry.stored.defined()) entry.stored = at::empty(shape, parameter.options());
  place.write(entry.stored, parameter);
  entry.written += parameter.numel();
  if (entry.written < entry.stored.numel()) return std::nullopt;
  return unfinished_.extract(place.name).mapped().stored;
}

}  // namespace braid::train
