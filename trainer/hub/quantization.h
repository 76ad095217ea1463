#pragma once

// Matrices in block-wise FP8, in which DeepSeek and Qwen release their models. Each block of a matrix has one scale, by
// which its elements are multiplied. The blocks at the matrix's lower and right edges may be smaller.

#include <braid/checkpoint/safetensors.h>

#include "hub/hub_tensor.h"
#include "hub/json_settings.h"

#include <array>
#include <optional>

namespace braid::train {

inline constexpr const char* kQuantization = "quantization_config";

/// The rows and the columns of a block.
using ScaleBlock = std::array<int64_t, 2>;

/// Removes `kQuantization` from a config.json, and returns its block if it had one. Throws a UsageError that names the
/// setting for any other kind of quantisation.
std::optional<ScaleBlock> take_quantization(JsonSettings& settings);

inline bool is_quantized(const StoredTensor& tensor) { return tensor.dtype == at::kFloat8_e4m3fn; }

/// Returns the name of the scales of the quantised tensor at `place`. Throws a UsageError unless `store` has them, and
/// they suit `block`.
std::string checked_scales(const TensorStore& store, const HubTensor& place, const std::optional<ScaleBlock>& block);

/// Returns `box` of the matrix at `place` in float32, and reads no other elements of it.
at::Tensor read_dequantized(TensorStore& store, const HubTensor& place, const ScaleBlock& block, Box box);

}  // namespace braid::train
