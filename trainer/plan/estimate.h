#pragma once

#include <braid/schedule/simulator.h>

#include "plan/links.h"
#include "plan/machine.h"

#include <vector>

namespace braid::train {

/// The keys that decide a job's speed and memory, but for its pipeline's stages and schedule.
struct Choice : Degrees {
  int64_t microbatch = 1;
  int recompute = 0;      ///< None, selective or full.
  bool reshards = false;  ///< Whether layers are gathered for each pass.
  bool scatters = false;  ///< Whether gradients are reduced for each microbatch.

  int64_t samples(const Config& config) const;  ///< Of a data-parallel rank.
  int64_t microbatches(const Config& config) const;
};

struct Estimate {
  double seconds = 0;
  double bubble = 0;
  double memory = 0;  ///< Of the largest rank.
  double mean_memory = 0;
};

/// Prices a choice from the costs that the model's layers report and what the machine can do.
class Estimator {
 public:
  Estimator(const Model& model, const Config& config, const Machine& machine, const Choice& choice);
  /// For a caller that has the choice's `layer_costs` already.
  Estimator(const Model& model, const Config& config, const Machine& machine, const Choice& choice,
            std::vector<PartCost> costs);

  /// Returns the time of one microbatch in one layer of that kind.
  double seconds(size_t kind) const { return prices_[kind].forward + prices_[kind].input + prices_[kind].weight; }

  Estimate simulate(const std::vector<StageParts>& stages, const schedule::Schedule& schedule) const;

  /// The two halves of `simulate`: what it gives the simulator, and what it makes of the result.
  std::vector<schedule::StageCosts> price(const std::vector<StageParts>& stages) const;
  Estimate summarize(const std::vector<StageParts>& stages, const std::vector<int>& placement,
                     const schedule::Simulation& simulation) const;

  /// What no schedule with this `placement` beats, if rank 0 runs `warm_up` forwards before its first backward.
  Estimate bound(const std::vector<StageParts>& stages, const std::vector<int>& placement, int warm_up) const;

  /// What no schedule and no cut into stages beats: the time and the memory of a mean rank that never waits.
  Estimate bound() const;

 private:
  struct RankCosts {
    double busy = 0;           ///< In the schedule.
    double afterwards = 0;     ///< To reduce the gradients and update the weights.
    double resting_bytes = 0;  ///< All but the activations that the schedule keeps.
  };

  /// The elements of some parameters that a rank computes with, by the group that FSDP shards them over.
  struct Held {
    double dense = 0;
    double experts = 0;

    static Held of(double all, double experts) { return {all - experts, experts}; }
    double all() const { return dense + experts; }
  };

  schedule::StageCosts price(size_t kind) const;
  schedule::StageCosts computation(size_t kind) const;
  /// What a pass through a layer waits for tensor, context and expert parallelism, in forward and in backward.
  std::array<double, 2> exchanges(const PartCost& layer) const;
  std::vector<RankCosts> price_ranks(const std::vector<StageParts>& stages, const std::vector<int>& placement) const;
  RankCosts price_rank(const StageParts& parts, double microbatch_seconds) const;
  /// The time in which FSDP gathers or reduce-scatters parameters whose elements have that many bytes.
  double sharding_seconds(const Held& held, double bytes) const;
  double shard_of(const Held& held) const;
  /// The bytes that a rank keeps all the time for these parameters, of which it trains some.
  double state_bytes(const Held& parameters, const Held& trained) const;
  double taking_turns(const std::vector<RankCosts>& ranks) const;

  const Model& model_;
  const Config& config_;
  const Machine& machine_;
  Choice choice_;
  Groups groups_;
  double microbatches_;
  double tokens_;                             // This rank's, in a mean microbatch.
  double most_tokens_;                        // This rank's, in the largest microbatch.
  double element_;                            // The bytes of an activation, or of a gathered weight.
  std::vector<PartCost> layer_costs_;         // By kind.
  std::vector<schedule::StageCosts> prices_;  // By kind, of one microbatch in one layer.
};

}  // namespace braid::train
