#pragma once

#include <braid/comm/mesh.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/pipeline/pipeline.h>

#include "config/config.h"
#include "hub/model.h"

#include <optional>
#include <string>
#include <vector>

namespace braid::train {

/// The most microbatches that the trainer generates a schedule for. Every rank builds and checks it before step 1.
inline constexpr int64_t kMostMicrobatches = 1 << 16;

/// How FSDP trades memory for traffic.
struct Sharding {
  bool reshard_after_forward = false;
  Accumulation accumulation = Accumulation::Unsharded;
};

/// How a job is spread over its ranks: the degrees, and every decision that follows from them. A layout is the same on
/// every rank, and is made without communicating.
struct Layout {
  Degrees degrees;
  /// Whether each replica has consecutive ranks, so that a host that is lost takes no stage away from all replicas.
  bool keeps_replicas_apart = false;

  schedule::Schedule schedule;
  std::string schedule_name;  ///< The name of the schedule or its file. Empty for plain gradient accumulation.
  std::vector<std::string> split_points;
  int microbatches = 1;    ///< The number of microbatches that each data-parallel rank runs in a step.
  int64_t microbatch = 1;  ///< The number of samples in the largest microbatch.

  Sharding sharding;
  Precision precision;

  /// Arranges the ranks of `world` along `kAxes`. Collective.
  Mesh make_mesh(const Group& world) const;
  /// The ranks of `mesh` that hold the same layers as this rank, and read different samples. Collective.
  static Group data_group(const Mesh& mesh);

  /// "4 ranks: pp 2 x dp_replicate 1 x dp_shard 2 x tp 1; 1F1B, cut before layers.3".
  std::string describe() const;
};

/// Decides what the job's keys leave open. Throws a UsageError if the job cannot run in its layout. Builds no layer.
Layout plan_layout(const Config& config, const Model& model);

/// The parts of that decision which the planner also needs.
int64_t chosen_microbatch(const Config& config);
Sharding chosen_sharding(const Config& config, const Degrees& degrees);
std::vector<std::string> balanced_split_points(const Layers& layers, const std::vector<int>& placement);

/// This rank's part of the model. Its loss is a sum over tokens, and its gradients are summed over the data-parallel
/// ranks.
struct DistributedModel {
  Pipeline pipeline;
  std::optional<DataParallel<Layers>> replicas;  ///< Set if the layout replicates the model without sharding it.
};

/// Applies the layout's transformations to a new copy of the model, which has no values yet. Collective.
DistributedModel apply_layout(const Config& config, const Model& model, const Layout& layout, const Mesh& mesh);

}  // namespace braid::train
