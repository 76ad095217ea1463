#pragma once

#include "hub/model.h"

#include <array>
#include <cstdint>
#include <string>

namespace braid::train {

/// The kinds of layer that a transformer's time and memory go to. The rest, such as its last norm, count as nothing.
enum class Part : uint8_t { Embedding, Attention, Mlp, Head, Other };

template <typename T>
struct ByPart : std::array<T, 5> {
  T& operator[](Part part) { return this->at(static_cast<size_t>(part)); }
  const T& operator[](Part part) const { return this->at(static_cast<size_t>(part)); }
};

/// The model's layers, with its blocks in halves, and what each is. None is built.
std::vector<std::pair<Layer, Part>> finest_layers(const Model& model, const Layers& layers);

/// What one layer asks of the tensor-parallel rank that has most of it. All but `parameters` are for one token.
struct Demand {
  double parameters = 0;
  double product_flops = 0;  ///< Of forward. Backward has as many for the inputs, and again for the weights.
  double attention_flops = 0;
  /// The elements that forward keeps for backward: without recomputation, with selective and with full.
  std::array<double, 3> kept{};
  double passing = 0;       ///< Those that backward holds beside them for a moment.
  double written = 0;       ///< Those that forward writes.
  double share_redone = 0;  ///< Of its products, by selective recomputation.
  int sums = 0;             ///< Over the tensor axis, in each direction.
};

ByPart<Demand> demands(const Model& model, const Config& config, int64_t tp, bool on_gpus);

}  // namespace braid::train
