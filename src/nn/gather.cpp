#include <braid/nn/gather.h>

#include "nn/layer_state.h"
#include "nn/parameter_state.h"
#include "nn/residence.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <unordered_set>

namespace braid {
namespace {

using Sizes = std::vector<int64_t>;

/// A tensor of the distributed model, and the first rank to hold each box of it.
struct HeldTensor {
  struct Box {
    Sizes sizes;
    int rank = 0;
  };

  Sizes shape;
  at::ScalarType dtype = at::kFloat;
  bool has_value = true;
  std::map<Sizes, Box> boxes;  ///< By their offsets.
};

using HeldTensors = std::map<std::string, HeldTensor>;

HeldTensors find_holders(const NamedTensors& own, const Group& world) {
  nlohmann::json listing = nlohmann::json::array();
  for (const auto& [name, tensor] : own) {
    if (detail::is_remote(tensor)) continue;
    const Parameter parameter(tensor);
    listing.push_back({name, parameter.shape().vec(), parameter.local().scalar_type(), parameter.has_value(),
                       parameter.offsets().vec(), parameter.local().sizes().vec()});
  }
  HeldTensors held;
  const std::vector<std::string> listings = world.all_gather_text(listing.dump());
  for (int rank = 0; rank < world.size(); ++rank) {
    for (const nlohmann::json& entry : nlohmann::json::parse(listings[rank])) {
      const auto [name, shape, dtype, has_value, offsets, sizes] =
          entry.get<std::tuple<std::string, Sizes, at::ScalarType, bool, Sizes, Sizes>>();
      HeldTensor& tensor = held.try_emplace(name, HeldTensor{shape, dtype, has_value}).first->second;
      if (c10::multiply_integers(sizes) > 0) tensor.boxes.try_emplace(offsets, HeldTensor::Box{sizes, rank});
    }
  }
  return held;
}

/// Why `plain` cannot be filled, or nothing if it can.
std::string find_mismatch(const HeldTensors& held, const NamedTensors& plain) {
  std::unordered_set<detail::TensorId> filled;
  for (const auto& [name, tensor] : held) {
    const auto found = plain.find(name);
    if (found == plain.end()) return fmt::format("the plain model has no '{}'; give both models the same names", name);
    if (const Sizes shape = Parameter(found->second).shape().vec(); shape != tensor.shape) {
      return fmt::format("'{}' has shape {}, but {} in the plain model; build the same architecture", name,
                         tensor.shape, shape);
    }
    if (!tensor.has_value) return fmt::format("'{}' has no value yet; initialise the model first", name);
    int64_t elements = 0;
    for (const auto& [offsets, box] : tensor.boxes) elements += c10::multiply_integers(box.sizes);
    if (elements != c10::multiply_integers(tensor.shape)) {
      return fmt::format("the ranks hold {} elements of '{}', whose shape is {}; pass the group of all ranks", elements,
                         name, tensor.shape);
    }
    filled.insert(detail::id_of(found->second));
  }
  for (const auto& [name, tensor] : plain) {
    if (filled.contains(detail::id_of(tensor))) continue;
    return fmt::format(
        "no rank holds the plain model's '{}'; give both models the same names, and pass the group of all ranks", name);
  }
  return "";
}

/// Returns the whole tensor, on the CPU of the ranks that receive it.
at::Tensor collect(const HeldTensor& tensor, const at::Tensor& own, const Group& world, std::optional<int> root) {
  const bool receives = root.value_or(world.rank()) == world.rank();
  at::Tensor whole = receives ? at::empty(tensor.shape, tensor.dtype) : at::Tensor();
  for (const auto& [offsets, box] : tensor.boxes) {
    const bool sends = box.rank == world.rank();
    if (!receives) {
      if (sends) world.send(Parameter(own).local().cpu(), *root).wait();
      continue;
    }
    at::Tensor part = whole;
    for (int64_t dim = 0; dim < whole.dim(); ++dim) part = part.narrow(dim, offsets[dim], box.sizes[dim]);
    if (sends) part.copy_(Parameter(own).local());
    if (!root) world.broadcast(part, box.rank).wait();
    if (root && !sends) world.recv(part, box.rank).wait();
  }
  return whole;
}

}  // namespace

ModelRef::ModelRef(const Layers& layers) {
  for (const Layer& layer : detail::without_remote_layers(layers)) add(layer.module(), layer.prefix());
}

void ModelRef::add(const torch::nn::Module& module, const std::string& prefix) {
  for (const auto& items : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : items) tensors_[detail::qualified_name(prefix, item.key())] = item.value();
  }
}

void gather_model(const ModelRef& distributed, const ModelRef& plain, const Group& world, std::optional<int> root) {
  if (root && (*root < 0 || *root >= world.size())) {
    throw UsageError("gather_model: there is no rank {} in group '{}', whose ranks are 0 to {}", *root, world.name(),
                     world.size() - 1);
  }
  const at::NoGradGuard no_grad;
  const bool receives = root.value_or(world.rank()) == world.rank();
  const HeldTensors held = find_holders(distributed.tensors(), world);
  for (const std::string& mismatch : world.all_gather_text(receives ? find_mismatch(held, plain.tensors()) : "")) {
    if (!mismatch.empty()) throw UsageError("gather_model: {}", mismatch);
  }
  for (const auto& [name, tensor] : held) {
    const auto own = distributed.tensors().find(name);
    const at::Tensor whole =
        collect(tensor, own == distributed.tensors().end() ? at::Tensor() : own->second, world, root);
    if (receives) Parameter(plain.tensors().at(name)).assign(whole);
  }
}

}  // namespace braid
