#pragma once

#include <braid/comm/mesh.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/pipeline/pipeline.h>

#include "config/config.h"
#include "hub/model.h"

#include <string>
#include <vector>

namespace braid::train {

/// The most microbatches that the trainer generates a schedule for. Every rank builds and checks it before step 1.
inline constexpr int64_t kMostMicrobatches = 1 << 16;

/// What the `parallel` keys leave open, decided. It is the same on every rank, and needs no rank to be running.
struct Layout {
  schedule::Schedule schedule;
  std::vector<std::string> split_points;
  int microbatches = 1;    ///< On each data-parallel rank, in a step.
  int64_t microbatch = 1;  ///< The samples in the largest.
};

/// Throws a UsageError if the job cannot run in its layout. Builds no layer.
Layout plan_layout(const Config& config, const Model& model);

/// The parts of that decision.
int64_t chosen_microbatch(const Config& config);
std::vector<std::string> balanced_split_points(const Layers& layers, int stages);
ShardOptions shard_options(const Config& config, const Layout& layout);

/// The axes pp, dp_replicate, dp_shard and tp, outermost first. Collective.
Mesh make_mesh(const Config& config, const Group& world);

/// This rank's part of the model, without values. Its loss is a sum over tokens, and its gradients are summed
/// over the data-parallel ranks. Collective.
Pipeline apply_layout(const Config& config, const Model& model, const Layout& layout, const Mesh& mesh);

}  // namespace braid::train
