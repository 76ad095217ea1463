#include "hub/quantization.h"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace braid::train {
namespace {

std::string scales_name(const HubTensor& place) { return place.name + "_scale_inv"; }

ScaleBlock read_scale_block(const JsonSettings& quantization) {
  if (quantization.get("quant_method", nullptr) != "fp8") quantization.refuse("quant_method", R"("fp8" for braid)");
  quantization.require("fmt", "e4m3");
  quantization.require("activation_scheme", "dynamic");
  const nlohmann::json block = quantization.get("weight_block_size", nullptr);
  const auto is_size = [](const nlohmann::json& size) {
    return size.is_number_integer() && size > 0 && size <= INT32_MAX;
  };
  if (!block.is_array() || block.size() != 2 || !std::ranges::all_of(block, is_size))
    quantization.refuse("weight_block_size", "a list of two positive numbers");
  return block.get<ScaleBlock>();
}

}  // namespace

std::optional<ScaleBlock> take_quantization(JsonSettings& settings) {
  if (!settings.has(kQuantization)) return std::nullopt;
  const JsonSettings quantization{settings.get(kQuantization, nullptr)};
  if (!quantization.object.is_object()) settings.refuse(kQuantization, "an object or null");
  settings.object.erase(kQuantization);
  try {
    return read_scale_block(quantization);
  } catch (const UsageError& error) {
    throw UsageError("{}.{}; use a release of the model that is not quantised", kQuantization, error.what());
  }
}

std::string checked_scales(const TensorStore& store, const HubTensor& place, const std::optional<ScaleBlock>& block) {
  const std::string folder = store.folder().string();
  std::vector<int64_t> shape = store.tensors().at(place.name).shape;
  if (!block) {
    throw UsageError(
        "tensor '{}' in '{}' is FP8, but its config.json has no {}; use the config.json that was saved with it",
        place.name, folder, kQuantization);
  }
  if (shape.size() < 2 || place.transposed)
    throw UsageError("tensor '{}' in '{}' is FP8, which braid reads only for a matrix [out, in]", place.name, folder);
  shape.end()[-2] = at::ceil_div(shape.end()[-2], block->front());
  shape.back() = at::ceil_div(shape.back(), block->back());
  std::string name = scales_name(place);
  const auto found = store.tensors().find(name);
  if (found == store.tensors().end())
    throw UsageError("'{}' lacks the tensor '{}', which has the scales of an FP8 matrix", folder, name);
  if (found->second.shape == shape && at::isFloatingType(found->second.dtype)) return name;
  throw UsageError("tensor '{}' in '{}' is {} {}, but a weight_block_size of {} calls for floats {}", name, folder,
                   c10::toString(found->second.dtype), found->second.shape, *block, shape);
}

at::Tensor read_dequantized(TensorStore& store, const HubTensor& place, const ScaleBlock& block, Box box) {
  const at::Tensor stored = store.whole(place.name);
  const at::Tensor matrix = place.read(stored);
  while (box.size() < 2) box.push_back({0, matrix.size(std::ssize(box))});
  at::Tensor scales = store.whole(scales_name(place));
  if (place.stacked > 0) scales = scales[place.index];
  // The view that gives the matrix's rows also gives their indices in the stored tensor.
  HubTensor in_one_matrix = place;
  in_one_matrix.stacked = 0;
  const at::Tensor rows = box_of(in_one_matrix.read(at::arange(stored.size(-2))), {box[0]});
  const at::Tensor columns = box_of(at::arange(stored.size(-1)), {box[1]});
  return box_of(matrix, box)
      .to(at::kFloat)
      .mul_(scales.to(at::kFloat)
                .index_select(1, columns.floor_divide(block[1]))
                .index_select(0, rows.floor_divide(block[0])));
}

}  // namespace braid::train
