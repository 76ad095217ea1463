#include "plan/estimate.h"

#include <ATen/ceil_div.h>

#include <algorithm>

namespace braid::train {
namespace {

using schedule::StageCosts;

constexpr double kFloatBytes = 4;
/// How often each element that forward writes passes to or from memory, in forward and in backward.
constexpr double kForwardPasses = 3;
constexpr double kBackwardPasses = 6;
/// The norm reads a gradient; AdamW reads it, and reads and writes the weight and two moments.
constexpr double kUpdatePasses = 8;
/// For an offloaded update, 12 bytes cross PCIe while 28 pass through the host's memory. No measurement backs this
/// figure.
constexpr double kSecondsOfAnOffloadedUpdate = 1e-9;
/// The copies around a sum over the tensor axis.
constexpr double kPassesOfASum = 6;

double as_double(int64_t count) { return static_cast<double>(count); }

}  // namespace

int64_t Choice::samples(const Config& config) const { return at::ceil_div(config.training.global_batch, data_ranks()); }

int64_t Choice::microbatches(const Config& config) const { return at::ceil_div(samples(config), microbatch); }

Estimator::Estimator(const Model& model, const Config& config, const Machine& machine, const Choice& choice)
    : model_(model),
      config_(config),
      machine_(machine),
      choice_(choice),
      microbatches_(as_double(choice.microbatches(config))),
      tokens_(as_double(choice.samples(config) * config.training.seq_len) / microbatches_),
      element_(config.dtype() == "float32" ? 4 : 2),
      layer_costs_(layer_costs(model, config, choice.tp, choice.microbatch)) {
  for (size_t kind = 0; kind < layer_costs_.size(); ++kind) prices_.push_back(price(kind));
}

double Estimator::collective(double bytes, int64_t ranks, int64_t stride) const {
  if (ranks == 1) return 0;
  const double sent = bytes * as_double(ranks - 1) / as_double(ranks);
  if (ranks * stride <= machine_.ranks_per_host) return machine_.inside(sent);
  // Each member on a host brings a link of its own, and a ring meets the latency once for each host.
  const double neighbours = std::max(1.0, as_double(machine_.ranks_per_host) / as_double(stride));
  const double latency = machine_.between.fixed * as_double(ranks) / neighbours;
  return std::max(machine_.inside(sent), latency + (machine_.between.per_unit * sent / neighbours));
}

StageCosts Estimator::price(size_t kind) const {
  const PartCost& layer = layer_costs_[kind];
  const double products = tokens_ * layer.product_flops / machine_.product_flops;
  const double attention = tokens_ * layer.attention_flops / machine_.attention_flops;
  const double pass = tokens_ * layer.written * element_ / machine_.memory_bytes;
  StageCosts costs{.forward = products + attention + (kForwardPasses * pass),
                   .input = products + (2.5 * attention) + (kBackwardPasses * pass),
                   .weight = tokens_ * layer.weight_flops / machine_.product_flops};
  if (config_.on_gpus() && layer.product_flops > 0) {
    // However few its tokens are, a microbatch reads the weights twice, and adds to their float32 gradients.
    const double per_byte = layer.parameters / machine_.memory_bytes;
    costs.forward += element_ * per_byte;
    costs.input += element_ * per_byte;
    costs.weight += 2 * kFloatBytes * layer.trained / machine_.memory_bytes;
  }
  const double weight_share = costs.weight / (costs.input + costs.weight);
  if (const auto timing = machine_.timings.find(kind); timing != machine_.timings.end()) {
    const double share =
        model_.layer_kinds[kind].cost({.tp = choice_.tp}).parameters / model_.layer_kinds[kind].cost({}).parameters;
    const double backward = share * timing->second.backward(tokens_);
    costs = {share * timing->second.forward(tokens_), backward * (1 - weight_share), backward * weight_share};
  } else {
    const double early = layer.backward_done_in_forward;
    costs = {costs.forward + (early * (costs.input + costs.weight)), (1 - early) * costs.input,
             (1 - early) * costs.weight};
  }

  const double summed = tokens_ * layer.all_reduced * element_;
  const double copies = choice_.tp > 1 && !config_.on_gpus() ? kPassesOfASum * summed / machine_.memory_bytes : 0;
  const double sums = summed > 0 ? (2 * collective(summed, choice_.tp, 1)) + copies : 0;
  const int recompute = model_.layer_kinds[kind].in_block ? choice_.recompute : 0;
  const double selective = (tokens_ * layer.recomputed_flops / machine_.product_flops) + (kForwardPasses * pass) + sums;
  costs.input += std::array{0.0, selective, costs.forward + sums}.at(recompute);
  costs.forward += sums;
  costs.input += sums;

  // A GPU gathers and reduces while it computes.
  const auto beside = [&](double& seconds, double bytes) {
    const double traffic = collective(bytes, choice_.dp_shard, choice_.tp);
    seconds = config_.on_gpus() ? std::max(seconds, traffic) : seconds + traffic;
  };
  double backward = costs.input + costs.weight;
  if (choice_.reshards) beside(costs.forward, layer.parameters * element_);
  beside(backward,
         (choice_.reshards ? layer.parameters * element_ : 0) + (choice_.scatters ? layer.trained * kFloatBytes : 0));
  if (choice_.scatters)
    backward += 3 * kFloatBytes * layer.trained / as_double(choice_.dp_shard) / machine_.memory_bytes;
  costs.input = backward - costs.weight;
  costs.activation = layer.kept.at(recompute) * element_ * as_double(choice_.microbatch * config_.training.seq_len);
  return costs;
}

std::vector<StageCosts> Estimator::price(const std::vector<StageParts>& stages) const {
  const bool one_host = choice_.ranks() <= machine_.ranks_per_host;
  const double stream = tokens_ * as_double(model_.decoder.dim) * element_;
  const double sent = stream / (config_.parallel.sequence_parallel ? as_double(choice_.tp) : 1);
  std::vector<StageCosts> all;
  for (const StageParts& stage : stages) {
    StageCosts& costs = all.emplace_back(StageCosts{0, 0, 0, (one_host ? machine_.inside : machine_.between)(sent), 0});
    for (size_t kind = 0; kind < stage.size(); ++kind) {
      for (const auto cost : {&StageCosts::forward, &StageCosts::input, &StageCosts::weight, &StageCosts::activation}) {
        costs.*cost += stage[kind] * prices_[kind].*cost;
      }
    }
  }
  return all;
}

Estimator::RankCosts Estimator::price_rank(const StageParts& parts, double microbatch_seconds) const {
  PartCost block;  // The mean of the model's blocks.
  for (size_t kind = 0; kind < parts.size(); ++kind) {
    if (!model_.layer_kinds[kind].in_block) continue;
    const double share = as_double(std::ssize(model_.layer_kinds[kind].layers)) / as_double(model_.decoder.layers);
    block.parameters += share * layer_costs_[kind].parameters;
    block.trained += share * layer_costs_[kind].trained;
    block.kept[0] += share * layer_costs_[kind].kept[0];
  }
  const bool has_embedding = parts.front() > 0;
  double parameters = 0;
  double trained = 0;
  double unit = block.parameters;
  double trained_unit = block.trained;
  double temporary = 0;
  for (size_t kind = 0; kind < parts.size(); ++kind) {
    if (parts[kind] == 0) continue;
    const PartCost& layer = layer_costs_[kind];
    const double held_once = has_embedding ? layer.tied_parameters : 0;
    parameters += parts[kind] * (layer.parameters - held_once);
    trained += parts[kind] * std::max(layer.trained - held_once, 0.0);
    trained_unit = std::max(trained_unit, layer.trained);
    unit = std::max(unit, layer.parameters);
    // While a block is recomputed, it holds all that it would have kept.
    const double recomputed = choice_.recompute > 0 && model_.layer_kinds[kind].in_block ? block.kept[0] : 0;
    temporary = std::max(temporary, layer.temporary + recomputed);
  }

  const double shard = trained / as_double(choice_.dp_shard);
  const double frozen_shard = (parameters - trained) / as_double(choice_.dp_shard);
  const double gradient = config_.training.reproducible ? 2 * kFloatBytes : kFloatBytes;
  const double units = config_.on_gpus() ? 2 : 1;
  // What the modules compute with, where that is a gathered or a cast copy. A frozen weight is itself cast.
  const double copies = choice_.dp_shard > 1      ? (choice_.reshards ? units * unit : parameters)
                        : element_ != kFloatBytes ? trained
                                                  : 0;
  const bool scatters = choice_.scatters && choice_.dp_shard > 1;
  RankCosts costs{.busy = microbatches_ * microbatch_seconds};
  const bool offloads = config_.on_gpus() && config_.optimizer.offload;
  costs.resting_bytes = machine_.overhead + ((offloads ? 1 : 3) * kFloatBytes * shard) +
                        (element_ * (frozen_shard + copies)) +
                        (gradient * (scatters ? shard + (units * trained_unit) : trained)) +
                        (temporary * element_ * as_double(choice_.microbatch * config_.training.seq_len));

  const double once = (choice_.reshards ? 0 : parameters * element_) + (scatters ? 0 : trained * gradient);
  double traffic = collective(once, choice_.dp_shard, choice_.tp) +
                   (2 * collective(shard * gradient, choice_.replicas(), choice_.dp_shard * choice_.tp));
  if (config_.on_gpus()) traffic = std::max(0.0, traffic - microbatch_seconds);
  costs.afterwards = traffic + (shard * (offloads ? kSecondsOfAnOffloadedUpdate
                                                  : kUpdatePasses * kFloatBytes / machine_.memory_bytes));
  return costs;
}

std::vector<Estimator::RankCosts> Estimator::price_ranks(const std::vector<StageParts>& stages,
                                                         const std::vector<int>& placement) const {
  std::vector<StageParts> held(choice_.pp, StageParts(prices_.size()));
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (size_t kind = 0; kind < prices_.size(); ++kind) held[placement[stage]][kind] += stages[stage][kind];
  }
  std::vector<RankCosts> ranks;
  for (const StageParts& parts : held) {
    double microbatch_seconds = 0;
    for (size_t kind = 0; kind < parts.size(); ++kind) microbatch_seconds += parts[kind] * seconds(kind);
    ranks.push_back(price_rank(parts, microbatch_seconds));
  }
  return ranks;
}

/// A step's seconds if all of its work is shared by the ranks that can run at once.
double Estimator::taking_turns(const std::vector<RankCosts>& ranks) const {
  if (machine_.ranks_at_once == 0) return 0;
  double sum = 0;
  for (const RankCosts& rank : ranks) sum += rank.busy + rank.afterwards;
  return sum * as_double(choice_.ranks() / choice_.pp) / as_double(machine_.ranks_at_once);
}

Estimate Estimator::simulate(const std::vector<StageParts>& stages, const schedule::Schedule& schedule) const {
  const schedule::Simulation simulation = schedule::simulate(schedule, price(stages));
  const std::vector<RankCosts> ranks = price_ranks(stages, schedule.placement());
  Estimate estimate{.seconds = taking_turns(ranks), .bubble = simulation.bubble_share};
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const double memory = ranks[rank].resting_bytes + simulation.ranks[rank].peak_activations;
    estimate.seconds = std::max(estimate.seconds, simulation.step_time + ranks[rank].afterwards);
    estimate.memory = std::max(estimate.memory, memory);
    estimate.mean_memory += memory / as_double(choice_.pp);
  }
  return estimate;
}

Estimate Estimator::bound(const std::vector<StageParts>& stages, const std::vector<int>& placement, int warm_up) const {
  const std::vector<StageCosts> costs = price(stages);
  const std::vector<RankCosts> ranks = price_ranks(stages, placement);
  Estimate least{.seconds = taking_turns(ranks)};
  double first_input = 0;
  double lightest = costs[0].activation;
  std::vector<bool> started(ranks.size());
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const RankCosts& rank = ranks[placement[stage]];
    if (!started[placement[stage]]) least.seconds = std::max(least.seconds, first_input + rank.busy + rank.afterwards);
    started[placement[stage]] = true;
    first_input += costs[stage].forward;
    least.memory = std::max(least.memory, rank.resting_bytes + costs[stage].activation);
    if (placement[stage] == 0) lightest = std::min(lightest, costs[stage].activation);
  }
  least.memory = std::max(least.memory, ranks[0].resting_bytes + (warm_up * lightest));
  return least;
}

}  // namespace braid::train
