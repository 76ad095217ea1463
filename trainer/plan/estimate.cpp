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
/// The copies that put what an all-to-all carries in the order of the ranks, and take it out of that order.
constexpr double kPassesOfAnExchange = 4;
/// Context-parallel attention runs in pieces, and each piece's keys and values travel while the one before it runs.
constexpr double kPiecesOfAttention = 8;
/// Attention's backward, in multiples of its forward.
constexpr double kAttentionBackward = 2.5;

double as_double(int64_t count) { return static_cast<double>(count); }

}  // namespace

int64_t Choice::samples(const Config& config) const { return at::ceil_div(config.training.global_batch, data_ranks()); }

int64_t Choice::microbatches(const Config& config) const { return at::ceil_div(samples(config), microbatch); }

Estimator::Estimator(const Model& model, const Config& config, const Machine& machine, const Choice& choice)
    : Estimator(model, config, machine, choice, layer_costs(model, config, choice, choice.microbatch)) {}

Estimator::Estimator(const Model& model, const Config& config, const Machine& machine, const Choice& choice,
                     std::vector<PartCost> costs)
    : model_(model),
      config_(config),
      machine_(machine),
      choice_(choice),
      groups_(choice),
      microbatches_(as_double(choice.microbatches(config))),
      tokens_(as_double(choice.samples(config) * at::ceil_div(config.training.seq_len, choice.cp)) / microbatches_),
      most_tokens_(as_double(choice.microbatch * at::ceil_div(config.training.seq_len, choice.cp))),
      element_(config.dtype() == "float32" ? 4 : 2),
      layer_costs_(std::move(costs)) {
  prices_.reserve(layer_costs_.size());
  for (size_t kind = 0; kind < layer_costs_.size(); ++kind) prices_.push_back(price(kind));
}

double Estimator::sharding_seconds(const Held& held, double bytes) const {
  return ring_seconds(machine_, groups_.shards, held.dense * bytes) +
         ring_seconds(machine_, groups_.expert_shards, held.experts * bytes);
}

double Estimator::shard_of(const Held& held) const {
  return (held.dense / as_double(groups_.shards.ranks)) + (held.experts / as_double(groups_.expert_shards.ranks));
}

StageCosts Estimator::computation(size_t kind) const {
  const PartCost& layer = layer_costs_[kind];
  const double products = tokens_ * layer.product_flops / machine_.product_flops;
  const double attention = tokens_ * layer.attention_flops / machine_.attention_flops;
  const double pass = tokens_ * layer.written * element_ / machine_.memory_bytes;
  StageCosts costs{.forward = products + attention + (kForwardPasses * pass),
                   .input = products + (kAttentionBackward * attention) + (kBackwardPasses * pass),
                   .weight = tokens_ * layer.weight_flops / machine_.product_flops};
  if (layer.product_flops > 0) {
    // However few its tokens are, a microbatch reads the weights twice, and adds to their float32 gradients. On a CPU
    // that shows only in experts, each of which has a small share of the tokens.
    const bool all = config_.on_gpus();
    const double read = element_ * (all ? layer.parameters : layer.expert_parameters) / machine_.memory_bytes;
    costs.forward += read;
    costs.input += read;
    costs.weight += 2 * kFloatBytes * (all ? layer.trained : layer.trained_experts) / machine_.memory_bytes;
  }
  const auto timing = machine_.timings.find(kind);
  if (timing == machine_.timings.end()) {
    const double early = layer.backward_done_in_forward;
    return {costs.forward + (early * (costs.input + costs.weight)), (1 - early) * costs.input,
            (1 - early) * costs.weight};
  }

  // The layer was timed whole. Expert parallelism leaves a rank as many rows, but fewer weights to read for them.
  const auto& cost_of = model_.layer_kinds[kind].cost;
  const LayerCost whole = cost_of({});
  const LayerCost own = cost_of({.tp = choice_.tp, .ep = choice_.ep});
  const double held = own.parameters / whole.parameters;
  const double work = whole.product_flops > 0 ? own.product_flops / whole.product_flops : held;
  const auto scaled = [&](const Pace& pace) { return (held * pace.fixed) + (work * pace.per_unit * tokens_); };
  const double backward = scaled(timing->second.backward);
  const double weight_share = costs.weight / (costs.input + costs.weight);
  return {scaled(timing->second.forward), backward * (1 - weight_share), backward * weight_share};
}

std::array<double, 2> Estimator::exchanges(const PartCost& layer) const {
  const double row = tokens_ * element_;
  const auto copies = [this](double passes, double bytes) { return passes * bytes / machine_.memory_bytes; };
  double either = 0;
  if (const double summed = row * layer.all_reduced; summed > 0 && choice_.tp > 1)
    either +=
        (2 * ring_seconds(machine_, groups_.tensor, summed)) + (config_.on_gpus() ? 0 : copies(kPassesOfASum, summed));

  // The rows go to their experts and come back, and nothing runs meanwhile. Forward first exchanges their counts.
  double counts = 0;
  if (const double sent = row * layer.dispatched; sent > 0 && choice_.ep > 1) {
    either += (2 * all_to_all_seconds(machine_, groups_.expert, sent / 2)) + copies(kPassesOfAnExchange, sent);
    counts = all_to_all_seconds(machine_, groups_.expert, 0);
  }
  if (layer.keys_and_values == 0 || choice_.cp == 1) return {counts + either, either};

  // A rank's two chunks together see the whole sequence and one chunk more. Backward gathers those keys again, and
  // returns their gradients. Each exchange also copies the rank's own keys into the order that it sends them in.
  const double own = row * layer.keys_and_values;
  const double whole = own * (as_double(choice_.cp) + 0.5);
  const double piece = all_to_all_seconds(machine_, groups_.context, whole / kPiecesOfAttention);
  const double attention = tokens_ * layer.attention_flops / machine_.attention_flops;
  const auto waited = [&](double times, double computing) {
    const double hidden = config_.on_gpus() ? std::min(times * piece, computing / kPiecesOfAttention) : 0;
    return (times * ((kPiecesOfAttention * piece) + copies(kPassesOfAnExchange, whole + own))) -
           ((kPiecesOfAttention - 1) * hidden);
  };
  return {counts + either + waited(1, attention), either + waited(2, kAttentionBackward * attention)};
}

StageCosts Estimator::price(size_t kind) const {
  const PartCost& layer = layer_costs_[kind];
  StageCosts costs = computation(kind);
  const auto [in_forward, in_backward] = exchanges(layer);
  const int recompute = model_.layer_kinds[kind].in_block ? choice_.recompute : 0;
  if (recompute == 1) {
    // Attention's result is kept, so its keys and values are not gathered again.
    PartCost again = layer;
    again.keys_and_values = 0;
    costs.input += (tokens_ * layer.recomputed_flops / machine_.product_flops) +
                   (kForwardPasses * tokens_ * layer.written * element_ / machine_.memory_bytes) + exchanges(again)[0];
  }
  costs.forward += in_forward;
  costs.input += in_backward + (recompute == 2 ? costs.forward : 0);

  // A GPU gathers and reduces while it computes, but not while the same links carry the other axes' traffic.
  const auto beside = [&](double& seconds, double traffic, double exchanging) {
    seconds = config_.on_gpus() ? std::max(seconds, traffic + exchanging) : seconds + traffic;
  };
  const bool shares_links = choice_.ep > 1 || choice_.cp > 1;
  const Held trained = Held::of(layer.trained, layer.trained_experts);
  const double gather =
      choice_.reshards ? sharding_seconds(Held::of(layer.parameters, layer.expert_parameters), element_) : 0;
  double backward = costs.input + costs.weight;
  beside(costs.forward, gather, shares_links ? in_forward : 0);
  beside(backward, gather + (choice_.scatters ? sharding_seconds(trained, kFloatBytes) : 0),
         shares_links ? in_backward : 0);
  if (choice_.scatters) backward += 3 * kFloatBytes * shard_of(trained) / machine_.memory_bytes;
  costs.input = backward - costs.weight;
  costs.activation = layer.kept.at(recompute) * element_ * most_tokens_;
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

double Estimator::state_bytes(const Held& parameters, const Held& trained) const {
  const bool is_sharded = choice_.shard_ranks() > 1;
  const bool offloads = config_.on_gpus() && config_.optimizer.offload;
  const double gradient = config_.training.reproducible ? 2 * kFloatBytes : kFloatBytes;
  const double shard = shard_of(trained);
  // What the modules compute with, where that is a gathered or a cast copy. A frozen weight is itself cast.
  const double copies = is_sharded                ? (choice_.reshards ? 0 : parameters.all())
                        : element_ != kFloatBytes ? trained.all()
                                                  : 0;
  return ((offloads ? 1 : 3) * kFloatBytes * shard) + (element_ * (shard_of(parameters) - shard + copies)) +
         (gradient * (is_sharded && choice_.scatters ? shard : trained.all()));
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
  Held parameters;
  Held trained;
  double unit = block.parameters;
  double trained_unit = block.trained;
  double temporary = 0;
  for (size_t kind = 0; kind < parts.size(); ++kind) {
    if (parts[kind] == 0) continue;
    const PartCost& layer = layer_costs_[kind];
    const double held_once = has_embedding ? layer.tied_parameters : 0;
    parameters.dense += parts[kind] * (layer.parameters - layer.expert_parameters - held_once);
    parameters.experts += parts[kind] * layer.expert_parameters;
    trained.dense += parts[kind] * std::max(layer.trained - layer.trained_experts - held_once, 0.0);
    trained.experts += parts[kind] * layer.trained_experts;
    trained_unit = std::max(trained_unit, layer.trained);
    unit = std::max(unit, layer.parameters);
    // While a block is recomputed, it holds all that it would have kept.
    const double recomputed = choice_.recompute > 0 && model_.layer_kinds[kind].in_block ? block.kept[0] : 0;
    temporary = std::max(temporary, layer.temporary + recomputed);
  }

  const double gradient = config_.training.reproducible ? 2 * kFloatBytes : kFloatBytes;
  const double units = config_.on_gpus() ? 2 : 1;
  const bool reshards = choice_.reshards && choice_.shard_ranks() > 1;
  const bool scatters = choice_.scatters && choice_.shard_ranks() > 1;
  RankCosts costs{.busy = microbatches_ * microbatch_seconds};
  costs.resting_bytes = machine_.overhead + state_bytes(parameters, trained) +
                        (reshards ? element_ * units * unit : 0) + (scatters ? gradient * units * trained_unit : 0) +
                        (temporary * element_ * most_tokens_);

  const double shard = shard_of(trained);
  double traffic = (reshards ? 0 : sharding_seconds(parameters, element_)) +
                   (scatters ? 0 : sharding_seconds(trained, gradient)) +
                   (2 * ring_seconds(machine_, groups_.replicas, shard * gradient));
  if (config_.on_gpus()) traffic = std::max(0.0, traffic - microbatch_seconds);
  const bool offloads = config_.on_gpus() && config_.optimizer.offload;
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
  return summarize(stages, schedule.placement(), schedule::simulate(schedule, price(stages)));
}

Estimate Estimator::summarize(const std::vector<StageParts>& stages, const std::vector<int>& placement,
                              const schedule::Simulation& simulation) const {
  const std::vector<RankCosts> ranks = price_ranks(stages, placement);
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

Estimate Estimator::bound() const {
  Estimate mean{.memory = machine_.overhead};
  for (size_t kind = 0; kind < prices_.size(); ++kind) {
    const PartCost& layer = layer_costs_[kind];
    const double count = as_double(std::ssize(model_.layer_kinds[kind].layers)) / as_double(choice_.pp);
    const Held parameters = Held::of(layer.parameters - layer.tied_parameters, layer.expert_parameters);
    const Held trained = Held::of(std::max(layer.trained - layer.tied_parameters, 0.0), layer.trained_experts);
    mean.seconds += count * microbatches_ * seconds(kind);
    mean.memory += count * (state_bytes(parameters, trained) + prices_[kind].activation);
  }
  return mean;
}

}  // namespace braid::train
